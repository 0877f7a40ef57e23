"""What a benchmark is given."""

import dataclasses
import tomllib
from pathlib import Path

from flaxformer_lite.data.files import open_file
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.downloads import pinned_copy

RECIPES = Path(__file__).parent.parent


@dataclasses.dataclass(frozen=True)
class Inputs:
    text_file: str | None
    sentences_file: str | None
    reviews_folder: str | None
    rounds: int
    scratch: Path
    captions_folder: str | None
    posts_folder: str | None
    model: str

    @property
    def text(self) -> str:
        """The path of tiny Shakespeare."""
        return self.text_file or downloaded(_address("shakespeare.toml", "train"), "--text")

    def sentences(self, count: int) -> list[str]:
        """English captions from Multi30k's validation set."""
        path = self.sentences_file or downloaded(
            _address("multi30k_fr_en.toml", "valid_target"), "--sentences"
        )
        return list(open_file(path).lines())[:count]


def _address(recipe: str, key: str) -> str:
    return tomllib.loads((RECIPES / recipe).read_text())["data"][key]


def downloaded(address: str, flag: str) -> str:
    try:
        return str(pinned_copy(address))
    except UserError as error:
        raise UserError(f"{error} Get that file and pass it with {flag}.") from error
