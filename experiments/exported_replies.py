"""Score a run's exports on its held-out pairs: python -m experiments.exported_replies RUN DATA OUT [N].

The run tuned a base model on the pairs in DATA. N of those that it held out are drawn at random.
This needs transformers, and llama-server on the PATH.
"""

import concurrent.futures
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
import transformers

import flaxformer_lite as fl
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.bootstrap import compare_predictions
from flaxformer_lite.tasks.text_scores import text_scores

MAX_TOKENS, BATCH = 100, 16


def in_transformers(folder: Path, prompts: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for first in range(0, len(prompts), BATCH):
        batch = tokenizer(prompts[first : first + BATCH], padding=True, return_tensors="pt")
        ids = model.generate(**batch, do_sample=False, max_new_tokens=MAX_TOKENS)
        replies += tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def in_llama_cpp(file: Path, prompts: list[str]) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def reply(prompt: str) -> str:
        body = json.dumps(dict(prompt=prompt, temperature=0, n_predict=MAX_TOKENS)).encode()
        while server.poll() is None:
            try:
                with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as response:
                    return json.load(response)["content"]
            except OSError as error:
                if getattr(error, "code", 503) != 503:  # Until it has loaded, it is absent or unavailable.
                    raise
                time.sleep(0.5)
        raise RuntimeError(f"llama-server ended. See {file}.log.")

    options = f"--host 127.0.0.1 --port {port} --offline -np {BATCH} -c {256 * BATCH} -t 1".split()
    with (
        open(f"{file}.log", "w") as log,
        subprocess.Popen(["llama-server", "-m", file, *options], stdout=log, stderr=log) as server,
        concurrent.futures.ThreadPoolExecutor(BATCH) as pool,
    ):
        try:
            return list(pool.map(reply, prompts))
        finally:
            server.terminate()


def main(run: str, data: str, out: str, count: str = "160") -> None:
    pairs = list(resolve(make_request(files={"data": data}), RunDirectory(run)).data.splits[0][1])
    pairs = random.Random(0).sample(pairs, min(int(count), len(pairs)))
    model, file = fl.load(run), Path(out, "replies.jsonl")
    fl.evaluate(
        model,
        data=[x._asdict() for x in pairs],
        columns="source,target",
        max_tokens=MAX_TOKENS,
        predictions=file,
    )
    ours = [json.loads(line)["output"] for line in file.read_text(encoding="utf-8").splitlines()]

    def scored(replies: list[str]) -> list[fl.Prediction]:
        return [fl.Prediction(*x, y, text_scores(y, x.target)) for x, y in zip(pairs, replies, strict=True)]

    def row(name: str, replies: list[str]) -> None:
        found = compare_predictions(
            (fl.Task(), fl.Task()), list(zip(scored(replies), scored(ours), strict=True))
        )
        cells = ["{:.4f} ({:+.4f} to {:+.4f})".format(x.score, *x.interval or ()) for x in found.values()]
        print(f"| {name} | {sum(map(str.__eq__, replies, ours))} | {' | '.join(cells)} |", flush=True)

    print(f"| Model | Same replies, of {len(pairs)} | `exact_match` | `rouge_l` |\n|---|---|---|---|")
    row("The run", ours)
    prompts = [f"{pair.source}\n" for pair in pairs]
    fl.export(model, out=(folder := Path(out, "transformers")))
    row("transformers", in_transformers(folder, prompts))
    for bits in (4, 8):
        fl.export(model, out=(gguf := Path(out, f"{bits}.gguf")), format="gguf", bits=bits)
        row(f"llama.cpp, {bits} bits ({gguf.stat().st_size / 1e6:.0f} MB)", in_llama_cpp(gguf, prompts))


if __name__ == "__main__":
    fl.setup()
    main(*sys.argv[1:])
