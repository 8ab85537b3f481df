import json

import pytest

from shardwise.layouts import stream
from tests.support import layouts


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "flan-t5", "bloom", "mixtral"])
@pytest.mark.covering
def test_verify_passes_and_names_a_block_with_a_planted_fault(
    command, checkpoint, tmp_path, monkeypatch, family, whole
):
    monkeypatch.setattr("shardwise.cli.verify._fits_whole", lambda *_: whole)
    (tmp_path / "map.json").write_text(
        json.dumps(layouts.options_for("half-on-disk", checkpoint(family))["device_map"])
    )
    job = ["verify", checkpoint(family), "--device-map", tmp_path / "map.json", "--device", "cpu", "--json"]
    status, output, _ = command(*job)
    assert (status, [check["passed"] for check in json.loads(output)["checks"]]) == (0, [True] * 4)

    block = layouts.blocks_in(checkpoint(family))[1]

    def fetch(model, weight, *arguments, real=stream.fetch, **options):
        tensor = real(model, weight, *arguments, **options)
        return tensor * 1.1 if weight.names[0].startswith(f"{block}.") else tensor

    monkeypatch.setattr(stream, "fetch", fetch)
    status, _, errors = command(*job)
    assert (status, f"The first block that differs is {block}." in errors) == (1, True)
