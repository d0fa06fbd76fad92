"""The pages on families say what the code does."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from policyport.models.catalogue import FAMILIES
from policyport.models.listing import option_rows

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page, folder):
    script = folder / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)))
    return runpy.run_path(str(script))


def test_the_training_examples_run(tmp_path):
    names = run_examples("training.md", tmp_path)
    assert len(names["values"]) == names["batch"]["seq_lens"].sum()


def test_the_added_family_acts(tmp_path):
    names = run_examples("adding-a-family.md", tmp_path)
    options = names["RecallOptions"](observation_shape=[4], action_space={"type": "discrete", "n": 3})
    assert names["Recall"](options).act({"frames": torch.zeros(5, 2, 4)}, False)["scores"].shape == (5, 3)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.name)
def test_each_family_and_option_is_described(family):
    assert f"`{family.name}`" in (DOCS / "families.md").read_text()
    text = (DOCS / "families.md").read_text() + (DOCS / "family-options.md").read_text()
    names = {row.name.rpartition(".")[2] for row in option_rows(family)} - {"type"}
    assert not {name for name in names if f"`{re.sub('^(policy|value)_hidden', 'hidden', name)}" not in text}
