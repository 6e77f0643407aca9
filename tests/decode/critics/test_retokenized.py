"""A critic with another tokenizer than the policy's."""

import json

import pytest

from tests.support import tiny
from valuetree import Decoder
from valuetree.errors import ValuetreeError


@pytest.fixture(scope="module")
def twin(assets, tmp_path_factory):
    """The run's own base, with its letters numbered backwards. It writes the same texts."""
    model = tiny.language_model("gpt2")
    rows = model.get_input_embeddings().weight.data
    rows[3:] = rows[3:].flip(0)
    return tiny.save(model, tmp_path_factory.mktemp("twin"), tiny.tokenizer(tiny.LETTERS[::-1]))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A model with a larger vocabulary, and a longer window, than the critic's."""
    tokenizer = tiny.byte_level()
    model = tiny.language_model("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    return tiny.save(model, tmp_path_factory.mktemp("stranger"), tokenizer)


@pytest.mark.parametrize("chat", [False, True])
def test_it_values_a_text_as_it_would_in_its_own_tokens(twin, assets, run, chat):
    def values(model):
        settings = {"simulations": 8, "trees": 7, "max_new_tokens": 1, "chat": chat, "c_puct": 1e3}
        rows = Decoder(model, critic=run).decode(tiny.PROMPTS, "mcts", **settings)
        children = [child for row in rows for child in row["trees"][0]["children"]]
        silent = ("<unk>",) if chat else ("<unk>", "<end>")  # They add nothing to the text.
        return [each["value"] for each in children if each["visits"] and each["text"] not in silent]

    assert values(twin) == pytest.approx(values(assets.gpt2), abs=1e-4)


def test_any_critic_ranks_any_models_blocks_even_past_its_window(stranger, run):
    decoder = Decoder(stranger, critic=run)
    for method in ("best-of-n", "block-search"):
        rows = decoder.decode(["漢字", "cat " * 60], method, candidates=3, ban_eos=True)
        assert [len(row["token_ids"]) for row in rows] == [5, 5]
    assert decoder.values(["a"], [" cat"]) == Decoder(run).values(["a"], [" cat"])


def test_it_cannot_guide_each_token(twin, run):
    decoder = Decoder(twin, critic=run)
    with pytest.raises(ValuetreeError, match=r"different tokenizer .* use best-of-n"):
        decoder.generate(["a"], "guided")
    with pytest.raises(ValuetreeError, match="different tokenizer"):
        decoder.logits_processor()


def test_a_comparison_notes_its_values(stranger, run, assets, cli, tmp_path):
    row = {"method": "best-of-n", "model": stranger, "critic": str(run), "candidates": 2}
    (tmp_path / "config.yaml").write_text(json.dumps({"compare": {"methods": [row]}}))
    flags = ["--prompts", assets.prompts, "--limit", 1, "--metrics", "length", "--ban_eos"]
    cli("compare", "--config", tmp_path / "config.yaml", *flags, "--output_dir", tmp_path)
    [noted] = json.loads(next(tmp_path.glob("generations/*.values.json")).read_text())["rows"]
    assert len(noted["values"]) == len(noted["pieces"]) + 1 == 6
