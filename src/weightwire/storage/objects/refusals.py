"""What the failures of an object store mean, and what to tell the user about each."""

import re

from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable, WeightwireError
from weightwire.storage.http.client import no_ranges
from weightwire.storage.http.proxies import proxy_refusal
from weightwire.storage.objects.clouds.amazon import Amazon
from weightwire.storage.objects.clouds.base import Cloud
from weightwire.storage.retrier import Transient, Verb

_STATUS_OF_CODE = {"AccessDenied": 403, "NoSuchKey": 404, "InternalError": 500, "SlowDown": 503}


class Refused(Exception):
    """An answer that asking again will not change. What it means depends on the question."""

    def __init__(self, status: int, text: str) -> None:
        code = re.search(r"<Code>(\w{1,64})</Code>", text, re.ASCII)
        self.status, self.code = status, code[1] if code else ""
        super().__init__(f"{status} {self.code}".strip())

    @property
    def is_absence(self) -> bool:
        """Of the object, and not its bucket. A reply to HEAD has no body to tell them apart."""
        return self.status == 404 and self.code not in ("NoSuchBucket", "ContainerNotFound")


def translate(text: str, cloud: Cloud, uri: str) -> Exception:
    """obstore tells most failures apart only in its text, which may quote a signature."""
    found = re.search(r"non-2xx status code: (\d{3})", text)
    status = int(found[1]) if found else 0
    if not status and (one := re.search(r"request failed for key .*\(code: (\w{1,64})\)", text)):
        # One of a batch of deletions. Azure gives a status and words, and S3 only a code.
        status = int(one[1]) if one[1].isdecimal() else _STATUS_OF_CODE.get(one[1], 400)
        code = "ContainerNotFound" if "container does not exist" in one[0] else one[1]
        text = "" if code.isdecimal() else f"<Code>{code}</Code>"
    if status == 407 or "proxy authorization required" in text.lower():
        return proxy_refusal()
    if status in (408, 429) or (status >= 500 and status not in (501, 507)):
        return Transient(f"the server answers {status}")
    if "<Code>RequestTimeout</Code>" in text or "Server returned error response" in text:
        return Transient("the server gave up on the request")  # S3 says so with 400, and 200.
    if re.match(r"Generic \w+ error: .{0,20}(token|'az |Azure CLI)", text):
        if "Error performing POST" not in text:  # The last resort, a metadata server, is a GET.
            return cloud.no_credential()
        if not status:
            return Transient("the service that gives tokens does not answer", answered=False)
        return Unauthorized(
            f"The login for {uri!r} is refused ({status}): log in again, correct the "
            f"client's id and secret, or set {cloud.credentials}"
        )
    if status or "redirect without LOCATION" in text:
        return Refused(status or 301, text)
    if "InvalidCertificate" in text:
        return Unavailable(
            f"The certificate of {cloud.endpoint} is refused: name its authority in SSL_CERT_FILE"
        )
    if "error sending request" in text:
        return Transient(f"{cloud.endpoint} does not answer", answered=False)
    if "HTTP error" in text:
        return Transient("its reply broke off")
    if "non-partial response" in text:
        return no_ranges(repr(uri))
    if re.search("empty path segment|illegal character sequence", text):
        return InvalidInput(
            f"A key under {uri!r} has an empty part, a part of dots or a control "
            "character: rename it, or name a narrower prefix"
        )
    return Unavailable(
        f"{cloud.endpoint} does not answer as an object store would: check {cloud.settings}"
    )


def explain(refusal: Refused, cloud: Cloud, what: str, verb: Verb = "read") -> WeightwireError:
    bucket = f"{cloud.noun} {cloud.bucket!r}"
    if refusal.code in ("InvalidObjectState", "BlobArchived"):
        return Unavailable(f"{what} is archived ({refusal}): restore it first")
    if refusal.code == "RequestTimeTooSkewed":
        return Unauthorized(f"{what} is refused ({refusal}): correct this machine's clock")
    if refusal.status in (401, 403) or re.search("Token|^(Invalid)?Authentic", refusal.code):
        if verb != "read":
            whom = "anonymous users" if cloud.anonymous else "this credential"
            return Unauthorized(
                f"The right to {verb} {what} is refused to {whom} ({refusal}): give one that may "
                f"write and delete there in {cloud.credentials}"
            )
        whom = "anonymous readers" if cloud.anonymous else "this credential"
        return Unauthorized(
            f"{what} is refused to {whom} ({refusal}): give one that may list and read it in "
            f"{cloud.credentials}"
        )
    if refusal.code in ("NoSuchUpload", "InvalidPart", "InvalidBlockList"):
        return Unavailable(
            f"The store has lost the parts of {what} ({refusal}), or its reply to the last "
            "request was lost: write it again, with no other writer of that name"
        )
    if refusal.status == 507 or re.search("Quota|StorageFull", refusal.code):
        return InvalidInput(f"Cannot {verb} {what}, as the store is full ({refusal}): make room")
    if refusal.status == 404:
        return NotFound(
            f"The {bucket} does not exist at {cloud.endpoint}: check its name, and {cloud.settings}"
        )
    if isinstance(cloud, Amazon) and (
        refusal.status == 301 or re.search("HeaderMalformed|Location", refusal.code)
    ):
        return InvalidInput(
            f"The {bucket} is not in the region {cloud.region!r}: set AWS_REGION to its own"
        )
    return InvalidInput(
        f"{cloud.endpoint} rejects the request to {verb} {what} ({refusal}): check the URI, and "
        f"{cloud.settings}"
    )
