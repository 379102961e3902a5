"""The examples in README.md and docs/ run, in order, in a folder of stand-in files.

Pages need no markup. A `python` block is run, and shares its variables with the page's later
ones. In a block marked `sh` or not at all, each `onnxshrink` command is run. A synopsis, which has
placeholders in capitals or brackets, must name a real command and options, and so must a command
behind `torchrun`. Scripts and modules of this repository must exist. To skip a block, put
`<!-- not run -->` on the line before it.

The stand-ins have learnt nothing, so the default budgets are lifted and exit code 3 is no fault.
"""

import re
import shlex
import sys
import traceback
from importlib.util import find_spec

import pytest
import typer
from markdown_it import MarkdownIt

import onnxshrink
from onnxshrink import cli
from onnxshrink.evaluation.task import Task
from onnxshrink.pipeline.parsing import build_pipeline
from tests.doc_examples import provide
from tests.helpers import ROOT

PAGES = ["README.md", *sorted(str(x.relative_to(ROOT)) for x in ROOT.glob("docs/**/*.md"))]
NEEDS_TORCH = re.compile(r"torch|finetune|distill|inq|binarize|onnxshrink\.train")
PLACEHOLDER = re.compile(r"\[.*|[A-Z]+(\.onnx)?|\.\.\.")


def examples(text):
    """The line, the language and the code of each Python block and each shell command."""
    tokens = MarkdownIt().parse(text)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type != "fence" or (before and "<!-- not run -->" in before.content):
            continue
        if token.info == "python":
            yield token.map[0] + 1, "python", token.content
        elif token.info in ("", "sh", "bash", "console"):
            for line in token.content.replace("\\\n", " ").splitlines():
                if re.match(r"(\$ |\w+=\S+ )*(onnxshrink|torchrun|python|scripts/|\.ci/)", line):
                    yield token.map[0] + 1, "sh", line.removeprefix("$ ")


def run_python(code, variables):
    variables |= provide(code)
    if re.search(r"\bbatches\b", code) and "torch" in code:
        import torch

        variables["batches"] = [[torch.tensor(variables[name]) for name in ("samples", "labels")]]
    exec(compile(code, "<example>", "exec"), variables)


def run_command(line, monkeypatch):
    words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
    if "onnxshrink" not in words:
        target = words[2].replace(".", "/") if words[1:2] == ["-m"] else words[words[0] == "python"]
        assert (ROOT / target).exists() or (ROOT / f"{target}.py").exists(), f"no {target}"
        return
    arguments = words[words.index("onnxshrink") + 1 :]
    if words[0] == "torchrun" or any(map(PLACEHOLDER.fullmatch, arguments)):
        command = typer.main.get_command(cli.app).commands[arguments[0]]
        known = {name for parameter in command.params for name in parameter.opts}
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= known
        for spec in re.findall(r"--passes ([a-z]\S+)", line):
            build_pipeline(spec)
        return
    provide(line)
    monkeypatch.setattr(sys, "argv", ["onnxshrink", *arguments])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert ended.value.code in (0, 3), f"exit code {ended.value.code}"


def failures(text, monkeypatch, capsys):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(Task, "limited", lambda _, scale: scale._replace(limit=1e4))
    variables, found = {"onnxshrink": onnxshrink}, []
    for line, language, code in examples(text):
        if NEEDS_TORCH.search(code) and not find_spec("torch"):
            continue
        try:
            run_python(code, variables) if language == "python" else run_command(code, monkeypatch)
        except Exception:
            said = capsys.readouterr().err
            found.append(f"Line {line}: {code}\n{said}{traceback.format_exc(limit=-2)}")
        capsys.readouterr()
    return found


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if found := failures((ROOT / page).read_text(encoding="utf-8"), monkeypatch, capsys):
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_pages_and_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}

    text = (ROOT / page).read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_wrong_examples_are_found(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    wrong = [
        "```python\nonnxshrink.optimise('in.onnx')\n```",
        "```\nonnxshrink optimize in.onnx out.onnx \\\n  --passes svd:rnak=3\n```",
        "```sh\nonnxshrink optimize IN.onnx OUT.onnx --pases SPEC\n```",
        "```sh\npython -m benchmarks.nothing\n```",
    ]
    text = "\n\n".join([*wrong, f"<!-- not run -->\n{wrong[0]}", "```\ny = W x\n```"])
    assert len(failures(text, monkeypatch, capsys)) == len(wrong)
