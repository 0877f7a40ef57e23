"""Public data named in a recipe as `https://...#sha256=...`: fetched once, checked, and kept in the cache."""

import re
from pathlib import Path
from typing import Any

from flaxformer_lite.addresses import shown
from flaxformer_lite.data.listing import is_pinned
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import cache_folder, unwritable_cache


def local_copy(location: str, flag: str, progress: Any = False) -> str:
    """A path as it is, or the downloaded copy of an address. `progress` is a bar in pooch's protocol."""
    if not is_pinned(location):
        return location
    import pooch
    import requests

    address, _, checksum = location.partition("#sha256=")
    name = shown(address)
    if not re.fullmatch("[0-9a-fA-F]{64}", checksum):
        raise UserError(f"The address {name} needs its checksum as #sha256= and 64 hexadecimal digits.")
    pooch.get_logger().setLevel("WARNING")
    try:
        return pooch.retrieve(
            address,
            f"sha256:{checksum}",
            fname=Path(name).name,
            path=cache_folder("downloads") / checksum[:16],
            downloader=pooch.HTTPDownloader(progressbar=progress, chunk_size=2**16, timeout=30),
        )
    except requests.RequestException as error:
        cause = f"status {error.response.status_code}" if error.response is not None else "no connection"
        raise UserError(
            f"Cannot download {name} ({cause}). Get that file and pass it with {flag}."
        ) from None  # The library's exceptions hold the whole address.
    except OSError as error:
        raise unwritable_cache(error) from error
    except ValueError:
        raise UserError(
            f"{name} does not match its checksum, so it was not kept. Pass a good copy with {flag}."
        ) from None
