"""Finding a Hugging Face model's files, in a folder, in a bucket or on the hub."""

import contextlib
import difflib
import hashlib
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.pretrained.wrapping import is_in_tower
from flaxformer_lite.storage.buckets import Bucket
from flaxformer_lite.storage.cache import cache_folder, file_digest
from flaxformer_lite.storage.files import write_atomically

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
HUB_NAME = r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"


class Repository:
    """Files are fetched one at a time and only when asked for, so `describe` downloads no weights.

    A name on the hub may end in `@revision`: a branch, a tag, a commit, or `refs/pr/N`.
    """

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self._bucket = Bucket(name) if is_remote(name) else None
        if self._bucket:
            self._bucket.refresh(lambda _: False)
            if not self._bucket.files:
                raise UserError(f"There is nothing in {name}.")
            path = self._bucket.path
        self.folder = path if path.is_dir() else None
        self.hub_name, _, revision = (name, "", "") if self.folder else name.partition("@")
        self._revision = revision or None
        if self.folder:
            return
        if path.exists():
            raise UserError(
                f"{name} is a file. A model is a folder: a run directory, or one with config.json."
            )
        path = Path(self.hub_name).expanduser()
        siblings = (
            [entry.name for entry in path.parent.iterdir() if entry.is_dir()] if path.parent.is_dir() else []
        )
        near = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.8)
        self._hint = f" Did you mean {path.parent / near[0]}?" if near else ""
        if name.startswith("runs/") or not re.fullmatch(HUB_NAME, name, re.ASCII):
            raise UserError(f"There is no folder {name}.{self._hint}")

    def file(self, name: str) -> Path | None:
        """Return the file's path on this machine, or None if the model has no such file."""
        if self._bucket:
            self._bucket.fetch(name.__eq__)
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            hub = import_extra("huggingface_hub", "pretrained")
        except UserError as error:
            raise UserError(
                f"There is no folder {self.name}.{self._hint} If it is a model on the hub: {error}"
            ) from error
        errors = import_extra("huggingface_hub.errors", "pretrained")
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # It narrates every retry.
        if self._cached(name, hub) is hub._CACHED_NO_EXIST:
            return None
        try:
            path = Path(hub.hf_hub_download(self.hub_name, name, revision=self._revision))
            # The model may be updated while it downloads, so the first file's commit holds for the rest.
            self._revision = path.parents[name.count("/")].name
            return path
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self.name} is gated. Accept its terms on the hub, then run: hf auth login"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(f"{self.hub_name} has no revision {self._revision} on the hub.") from error
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            # A mirror's 404 does not say whether the file or the model is missing. config.json settles that.
            response = getattr(error.__cause__, "response", None)
            if name != "config.json" and getattr(response, "status_code", None) == 404:
                with contextlib.suppress(OSError):
                    write_atomically(self._absence(name), "")
                return None
            if name != "config.json" and self._is_known_to_lack(name, hub):
                return None
            if isinstance(config := self._cached("config.json", hub), str):
                raise UserError(
                    f"The cache lacks {name} of {self.name}, and the hub did not say whether there is one. "
                    "Load the model once with a network. Or, to use only the files that are here, name "
                    f"their folder: {Path(config).parent}"
                ) from error
            raise UserError(
                f"There is no folder {self.name}.{self._hint} The hub did not give its {name} either. "
                "Check the spelling and the network; a private model needs: hf auth login"
            ) from error

    def _cached(self, name: str, hub: Any) -> Any:
        return hub.try_to_load_from_cache(self.hub_name, name, revision=self._revision)

    def _absence(self, name: str) -> Path:
        """Return where a mirror's 404 is noted. The hub's client notes only the hub's own."""
        key = hashlib.sha256(f"{self.hub_name} {self._revision} {name}".encode()).hexdigest()
        return cache_folder("absent") / key

    def _is_known_to_lack(self, name: str, hub: Any) -> bool:
        """Offline, a file that is not in the cache may merely never have been fetched."""
        if self._absence(name).exists() or (name == WEIGHTS and isinstance(self._cached(INDEX, hub), str)):
            return True
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):  # `hf download` keeps a listing.
            return all(
                f.path != name for f in hub.get_cached_repo_tree(self.hub_name, revision=self._revision)
            )
        return False

    def digest(self) -> str:
        """Hash the weights, the config and the tokenizer."""
        files = [
            *self.weight_files(is_in_tower),
            *filter(None, map(self.file, ("config.json", "tokenizer.json"))),
        ]
        digests = " ".join(map(file_digest, files))
        return hashlib.sha256(digests.encode()).hexdigest()

    def json(self, name: str, kind: type = dict) -> Any:
        """Return the file's settings, or none if there is no such file."""
        if (path := self.file(name)) is None:
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} in {self.name} is not valid JSON: {error}") from error
        if not isinstance(content, kind):
            raise UserError(f"{name} in {self.name} is not a JSON {'object' if kind is dict else 'array'}.")
        return content

    def weight_files(self, is_unwanted: Callable[[str], bool] = lambda tensor: False) -> list[Path]:
        """Fetch the files of weights. A shard that holds only unwanted tensors is not fetched."""
        if whole := self.file(WEIGHTS):
            return [whole]
        if not isinstance(shards := self.json(INDEX).get("weight_map", {}), dict):
            raise UserError(f"The weight_map of {INDEX} in {self.name} is not an object.")
        names = sorted({str(shard) for tensor, shard in shards.items() if not is_unwanted(tensor)})
        paths = [self.file(Path(name).name) for name in names]
        if not names:
            elsewhere = (
                " Or, if a pull request on the model's page adds them, as is common, "
                f"name that revision: {self.hub_name}@refs/pr/N, where N is its number."
            )
            raise UserError(
                f"{self.name} has no safetensors weights. Pickled ones (pytorch_model.bin) can run code, so "
                "they are never opened: load the model in transformers and save it with save_pretrained."
                + ("" if self.folder else elsewhere)
            )
        if None in paths:
            raise UserError(f"{self.name} lacks {names[paths.index(None)]}, which {INDEX} lists.")
        return [path for path in paths if path]
