"""One file for each family of Hugging Face models: its config, and the names of its weights."""

from flaxformer_lite.pretrained.families.bart import BART, MARIAN
from flaxformer_lite.pretrained.families.bert import BERT, DISTILBERT, ROBERTA
from flaxformer_lite.pretrained.families.gemma import GEMMA3
from flaxformer_lite.pretrained.families.gemma4 import GEMMA4
from flaxformer_lite.pretrained.families.gpt2 import GPT2
from flaxformer_lite.pretrained.families.gpt_neox import GPT_NEOX
from flaxformer_lite.pretrained.families.hybrids import HYBRIDS
from flaxformer_lite.pretrained.families.llama import LLAMA
from flaxformer_lite.pretrained.families.mixtral import MIXTRAL
from flaxformer_lite.pretrained.families.modernbert import MODERNBERT
from flaxformer_lite.pretrained.families.qwen import QWEN2, QWEN3
from flaxformer_lite.pretrained.families.smollm3 import SMOLLM3
from flaxformer_lite.pretrained.families.smolvlm import SMOLVLM
from flaxformer_lite.pretrained.families.t5 import T5
from flaxformer_lite.pretrained.families.vit import VIT
from flaxformer_lite.pretrained.families.whisper import WHISPER

FAMILIES = (
    GPT2,
    LLAMA,
    T5,
    QWEN2,
    QWEN3,
    GEMMA3,
    GPT_NEOX,
    MIXTRAL,
    BERT,
    ROBERTA,
    DISTILBERT,
    BART,
    MARIAN,
    VIT,
    WHISPER,
    SMOLLM3,
    MODERNBERT,
    GEMMA4,
    *HYBRIDS,
    SMOLVLM,
)
"""A model that fits several is exported as the first."""
