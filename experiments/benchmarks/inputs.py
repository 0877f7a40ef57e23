"""What a benchmark is given."""

import dataclasses
import tomllib
from pathlib import Path

from flaxformer_lite.data.files import open_file
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.downloads import pinned_copy

RECIPES = Path(__file__).parent.parent
# By Elliott, Frank, Sima'an and Specia (2016), for non-commercial research and education.
_MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
_CHECKSUMS = {
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
}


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

    def captions(self, name: str) -> str:
        """Return the path of one of Multi30k's files, such as val.de.gz."""
        if self.captions_folder:
            return str(Path(self.captions_folder, name))
        return downloaded(f"{_MULTI30K}/{name}#sha256={_CHECKSUMS[name]}", "--captions")


def _address(recipe: str, key: str) -> str:
    return tomllib.loads((RECIPES / recipe).read_text())["data"][key]


def downloaded(address: str, flag: str) -> str:
    try:
        return str(pinned_copy(address))
    except UserError as error:
        raise UserError(f"{error} Get that file and pass it with {flag}.") from error
