"""Takes completions from a model in training, for an objective that learns from them or for metrics."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from transformers import GenerationConfig

from shardwise.compat import Tokenizer
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.data.forms.tools import tools_of
from shardwise.layouts.apply import LoadedModel
from shardwise.model.languages import has_language_codes
from shardwise.options.generation import GenerationOptions
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.runtime.examples import Question
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.calls import by_name
from shardwise.tasks.generation.completions import Completion, assistant_message
from shardwise.tasks.generation.engine import Engine, Setup
from shardwise.tasks.generation.reply import Expected, ReplyParser, place_after
from shardwise.tasks.generation.settings import Settings
from shardwise.tasks.generation.text import tidies_spaces
from shardwise.tasks.training.objectives.base import Sample, Sampler


def sampler(
    model: LoadedModel, plan: Plan | None, tokenizer: Tokenizer, options: TrainOptions, greedy: bool = False
) -> Sampler:
    """Only the model's special tokens carry over, so that samples come from the distribution that is trained."""
    assert plan is not None, "sampling is planned for metrics, and for an objective that learns from prompts"
    root, context, own = model.root, model.context, model.spec.generation_config
    tokens = {name: getattr(own, name) for name in ("bos_token_id", "eos_token_id", "decoder_start_token_id")}
    if has_language_codes(tokenizer):
        tokens["forced_bos_token_id"] = own.forced_bos_token_id
    how = GenerationOptions(
        do_sample=True,
        top_k=0,
        temperature=options.temperature,
        seed=options.seed,
        num_return_sequences=options.num_generations,
    )
    defaults = GenerationConfig(**tokens, max_new_tokens=options.max_completion_length)  # the context may lower this
    settings = Settings(defaults, GenerationOptions() if greedy else how, root.model, root.structure)
    settings.samples_as_torch = False

    @cache
    def chat_format() -> ChatFormat:
        ends = [tokenizer.decode([token]) for token in settings.end_tokens]
        return ChatFormat(Template(tokenizer, options), ends)

    def sampled(question: Question, completion: Completion) -> Sample:
        sample = Sample(completion.token_ids, completion.text, settings.decoder_start)
        if isinstance(question.row["prompts"], str):
            return sample
        form = chat_format().reply_form
        tools = by_name(tools_of(question.row.get("tools", ())) or chat_format().template.tools)
        expected = Expected(tokenizer, form, place_after(form, tokenizer.decode(question.input_ids)), tools)
        parser = ReplyParser(expected, settings.request(question.input_ids).start, (), tidies_spaces(tokenizer))
        answer = parser.finish([token for token in sample.tokens if token not in settings.end_tokens])
        return sample._replace(message=assistant_message(answer, parser.take_reasoning(), parser.calls))

    def sample(questions: Sequence[Question], seeds: Sequence[int]) -> list[list[Sample]]:
        engine, found = Engine(tokenizer, Setup(Runner(root, context, plan.settings.limit))), {}
        try:
            for question, seed in zip(questions, seeds, strict=True):
                engine.add(replace(settings.request(question.input_ids), seed=seed))
            while engine.unfinished:
                for output in engine.step():
                    if output.error:
                        raise output.error
                    found[output.request] = output.completions or []
        finally:  # the cache would be stale after a step
            context.cache = None
            context.drop_recordings()
        return [[sampled(question, each) for each in found[at]] for at, question in enumerate(questions)]

    return sample
