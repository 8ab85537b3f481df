"""llama.cpp as a peer for one prompt. pip compiles it for this CPU; conda-forge's build has no AVX."""

import json
import multiprocessing


def can_run(job):
    return job.model.endswith("gpt2") and job.device == "cpu" and job.prompts == job.beams == 1


def _convert(name, path):
    """To GGUF in float32. llama.cpp's own converter is not in its packages."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    config, backend = model.config, transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    words = json.loads(backend.to_str())["model"]
    writer = gguf.GGUFWriter(path, "gpt2")
    settings = {
        "block_count": config.n_layer,
        "context_length": config.n_positions,
        "embedding_length": config.n_embd,
        "feed_forward_length": 4 * config.n_embd,
        "head_count": config.n_head,
        "layer_norm_eps": config.layer_norm_epsilon,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": sorted(words["vocab"], key=words["vocab"].get),
        "token_merges": [" ".join(pair) for pair in words["merges"]],
        "eos_token_id": config.eos_token_id,
    }
    for setting, value in settings.items():
        getattr(writer, f"add_{setting}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for key, tensor in model.named_parameters():
        rows = tensor.T if ".h." in key and tensor.ndim == 2 else tensor
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), rows.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def contender(job, scratch):
    import llama_cpp

    path = scratch / "model.gguf"
    converting = multiprocessing.get_context("spawn").Process(target=_convert, args=(job.model, path))
    converting.start()  # apart, so that it is not in the peak
    converting.join()
    return decoding(job, path, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32)


def decoding(job, path, **cache):
    import llama_cpp
    import numpy as np
    import torch
    import transformers

    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False, **cache)
    prompt = job.ids(transformers.AutoTokenizer.from_pretrained(job.model))[0]

    def work():
        model.reset()
        tokens = []
        while len(tokens) < job.new_tokens:
            model.eval(tokens[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            logits[model.token_eos()] = -np.inf
            tokens.append(int(logits.argmax()))
        return [tokens]

    return work
