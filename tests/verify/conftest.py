import pytest
import transformers as hf

from tests.verify.peers import SMOL, perturbed
from tests.verify.test_families import CAUSAL, LLAMA


@pytest.fixture(scope="session")
def chatty(once):
    """A tiny random Llama with SmolLM2's tokenizer and template."""

    def make(folder):
        config = hf.LlamaConfig(
            **LLAMA | dict(vocab_size=49152, max_position_embeddings=256, num_hidden_layers=1),
            bos_token_id=1,
            eos_token_id=2,
        )
        perturbed(CAUSAL, config).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)

    return once("chatty", make)
