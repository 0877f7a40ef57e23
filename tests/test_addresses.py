import pytest

from flaxformer_lite.addresses import redacted, redacted_text, shown


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://me:p@ss@host:80/a@b.txt?key=x/y#sha256=00", "https://host:80/a@b.txt#sha256=00"),
        ("https://token@host?mail=a@b&key=x", "https://host"),
        ("https://me:a/b?c#d@host/a.txt?mail=a@b&key=x", "https://host/a.txt"),
        ("https://host:8080/@me/a.txt", "https://host:8080/@me/a.txt"),
        ("http://[::1]:80/@me/a.txt?x", "http://[::1]:80/@me/a.txt"),
        ("sftp://me:pw@host/a.txt", "sftp://host/a.txt"),
        ("s3://bucket/a.txt?X-Amz-Signature=1", "s3://bucket/a.txt"),
        ("s3://bucket/why?.txt", "s3://bucket/why?.txt"),
        ("hf://gpt2@main/a.txt", "hf://gpt2@main/a.txt"),
        ("notes/me:x@home?a=b.txt", "notes/me:x@home?a=b.txt"),
    ],
)
def test_only_the_secrets_of_an_address_are_left_out(address, expected):
    assert shown(address) == expected and redacted(redacted(address)) == redacted(address)
    assert (redacted(address) == address) == (expected == address)
    assert redacted_text(f"Cannot read '{address}'. Sorry.") == f"Cannot read '{redacted(address)}'. Sorry."
