"""What keeps the next objective or family in a place of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import vidllm
from support.families import FIXTURES
from vidllm.families.loading import pretrained_families

SOURCE = Path(vidllm.__file__).parent


def files_that_name(pattern):
    files = [file for file in SOURCE.rglob("*") if file.suffix in (".py", ".jinja", ".html")]
    return {str(file.relative_to(SOURCE)) for file in files if re.search(pattern, file.read_text())}


@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_only_the_objectives_and_their_settings_name_one(objective):
    pattern = rf"{objective.upper()}|{objective.title()}|(?<![A-Za-z]){objective}"
    others = {name for name in files_that_name(pattern) if not name.startswith("objectives/")}
    assert others == {"config/objectives.py", "config/__init__.py"}


def test_only_its_own_file_names_a_family():
    for model_type in ("internvl", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        [file] = files_that_name(f'"{model_type}"')
        assert file.startswith("families/models/")


def test_every_family_has_a_fixture_and_so_is_in_the_tests_of_all_families():
    installed = {name for name in pretrained_families() if name in transformers.CONFIG_MAPPING}
    assert installed == {fixture()[0].model_type for fixture in FIXTURES.values()}


def test_a_report_does_not_wait_for_torch_to_load():
    code = "import sys, vidllm.report.page; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
