"""Real clients against `valuetree serve`. clients.sh runs this."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.support.serving import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Long enough to be stored as one block, and to be remembered from one question to the next.
PREAMBLE = "Here are some questions about the world, each with a short and plain answer. " * 5
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large fish"], "label": 0},
    {"text": "Two plus two makes", "choices": ["seventeen", "four"], "label": 1},
    {"text": PREAMBLE + "Snow is", "choices": ["white", "très chaud"], "label": 0},
]


def check_openai(served):
    question = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}]}
    create = served.client.chat.completions.create
    [whole] = create(**question, temperature=0, max_tokens=24).choices
    chunks = create(**question, temperature=0, max_tokens=24, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert whole.finish_reason == "stop", whole
    print(f"openai: {whole.message.content!r}, streamed or not")


def write_tasks(folder):
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[label]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, own in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | own))


def lm_eval_answers(programs, folder, kind, arguments):
    """By task, what the model gave for each of lm-eval's requests."""
    command = [programs / "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", "choose,write", "--batch_size", "2"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / kind], check=True)
    answers = {}
    for task in ("choose", "write"):
        [file] = (folder / kind).rglob(f"samples_{task}_*.jsonl")
        rows = map(json.loads, file.read_text().splitlines())
        answers[task] = [each for row in rows for each in row["filtered_resps"]]
    return answers


def check_lm_eval(served, programs, folder):
    write_tasks(folder)
    own = lm_eval_answers(programs, folder, "hf", f"pretrained={MODEL},dtype=float32")
    arguments = f"model={MODEL},base_url={served.url}/completions"
    ours = lm_eval_answers(programs, folder, "local-completions", arguments)
    assert ours["write"] == own["write"], (ours, own)
    assert [greedy for _, greedy in ours["choose"]] == [greedy for _, greedy in own["choose"]]
    pairs = zip(ours["choose"], own["choose"], strict=True)
    gap = max(abs(float(first[0]) - float(second[0])) for first, second in pairs)
    assert gap < 1e-3, (ours, own)
    print(f"lm-eval: the same texts, and log-likelihoods within {gap:.1g} of the model's own")


def check_guidellm(served, programs, folder):
    before = served.metric("valuetree_requests_total", status="200")
    options = {
        "--backend": f"kind=openai_http,target={served.root}",
        "--profile": "kind=synchronous",
        "--constraint": "kind=max_requests,count=3",
        "--tokenizer": f"kind=hf_auto,model={MODEL}",
        "--data": "kind=synthetic_text,prompt_tokens=8,output_tokens=4",
    }
    flags = [word for pair in options.items() for word in pair]
    subprocess.run([programs / "guidellm", "run", *flags], cwd=folder, check=True)
    answered = served.metric("valuetree_requests_total", status="200")
    assert answered - before >= 3
    assert answered == served.metric("valuetree_requests_total")
    print("guidellm: every request was answered")


if __name__ == "__main__":
    programs = Path(sys.argv[1]) / "bin"
    with TemporaryDirectory() as scratch, serving(model=MODEL, device="cpu") as served:
        check_openai(served)
        check_lm_eval(served, programs, Path(scratch))
        check_guidellm(served, programs, Path(scratch))
    with serving(model=MODEL, device="cpu", proxy="prompt:Answer like a pirate.") as served:
        apps = Path(__file__).with_name("apps.py")
        subprocess.run([programs.parent / "apps/bin/python", apps, served.url], check=True)
