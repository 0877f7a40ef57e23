"""A LoRA step on SmolLM2, beside PEFT's."""

from experiments.benchmarks.contest import Work, contest, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.training import stepper

SMOL, RANK, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M", 8, 4, 256


def _ours() -> Work:
    tuned_jax()
    run = stepper(
        {"init": SMOL, "lora.rank": RANK, "train.batch_size": ROWS, "train.sequence_length": LENGTH}
    )
    return lambda steps: run(steps) or resident_bytes(peak=True)


def _peft() -> Work:
    import peft
    import torch
    import transformers as hf

    base = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer, tokens = (
        torch.optim.AdamW(trained, fused=True),
        torch.randint(base.config.vocab_size, (ROWS, LENGTH)),
    )

    def run(steps: int) -> int:
        for _ in range(steps):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return resident_bytes(peak=True)

    return run


def lora(inputs: Inputs) -> None:
    (results,) = contest({"ours": _ours, "PEFT": _peft}, inputs.rounds, [1], as_command=["ours"])
    rows = [
        (name, f"{r.seconds:.1f}", f"{r.seconds / results['ours'].seconds:.2f}×", f"{r.output / 1e9:.1f}")
        for name, r in results.items()
    ]
    table(
        f"LoRA on SmolLM2-135M, {ROWS} × {LENGTH} tokens",
        ("", "s", "time against ours", "peak memory, GB"),
        rows,
    )
