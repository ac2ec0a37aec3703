"""The rows for downloads and storage services."""

from hangwatch_coordinator.catalog.errors.peers import LOST_CONNECTION
from hangwatch_coordinator.catalog.errors.rows import (
    BAD_SETUP,
    OUTAGE,
    OUTAGE_THAT_MAY_LAST,
    SETUP_THAT_MAY_PASS,
    TYPE,
    UNKNOWN,
    row,
)
from hangwatch_coordinator.model.errors import ErrorKind

_FETCH_FIRST = "download what the job needs before it starts."


def _status(codes: str) -> str:
    """Return the pattern for HTTP statuses, as urllib, requests, httpx, aiohttp and boto put it."""
    return (
        rf"HTTP Error (?:{codes})\b|\b(?:{codes}) (?:Server|Client) Error|error ['(](?:{codes}) "
        rf"|ResponseError: (?:{codes}),|An error occurred \((?:{codes})\)"
        rf"|too many (?:{codes}) error|(?i:status(?:[ _]code)?|HTTP"
        rf"|returned error:?)[:= ]+(?:{codes})\b"
    )


NO_CONNECTION = row(
    rf"{TYPE}ConnectionError:(?!.*(?:{LOST_CONNECTION}|(?i:time.?out|timed out)))",
    OUTAGE_THAT_MAY_LAST,
    "A connection to a server failed.",
    f"Try the address from that node. Retry, or {_FETCH_FIRST}",
)
"""Clients such as requests raise this type. A socket's own errors have more special ones."""

ROWS = (
    row(
        _status("50[0234]|408") + r"|\((?:InternalError|RequestTimeout)\)|Service ?Unavailable"
        r"|50[24]\W+(?:Bad Gateway|Gateway Time)",
        OUTAGE,
        "A server that the job depends on failed to answer a request. That usually passes.",
        f"Retry, or {_FETCH_FIRST}",
    ),
    row(
        _status("429") + r"|\(SlowDown\)|Too Many Requests|reduce your request rate"
        r"|\b403\b.{0,20}rate limit exceeded",
        OUTAGE,
        "A server turned the job away for making too many requests.",
        f"Wait a little and retry. Let one rank fetch for all, or {_FETCH_FIRST}",
    ),
    row(
        r"NoCredentialsError",
        SETUP_THAT_MAY_PASS,
        "The job has no AWS credentials, or the node's metadata service did not give them in time.",
        "Give every node credentials. If it fails only now and then, raise "
        "AWS_METADATA_SERVICE_NUM_ATTEMPTS.",
    ),
    row(
        rf"^(?=.*(?:{_status('40[13]')})).*(?:[Ee]xpired|xethub\.hf\.co|cdn-lfs)",
        OUTAGE_THAT_MAY_LAST,
        "A server refused a signed link or a token, which may have expired.",
        f"Retry with a fresh one, or {_FETCH_FIRST}",
    ),
    row(
        _status("40[13]") + r"|GatedRepoError|gated repo|\(AccessDenied\)",
        BAD_SETUP,
        "A server refused the job's credentials, or the job has none.",
        "Check the name of what it asks for, and give every node a token that may read it.",
    ),
    row(
        _status("404")
        + r"|404\W+Not Found|R(?:epository|evision)NotFoundError|\(NoSuch(?:Key|Bucket)\)"
        r"|is not a valid model identifier|Repo id must be in the form",
        SETUP_THAT_MAY_PASS,
        "What the job asks a server for is not there.",
        "Check its name or path. A local folder that is missing is taken for a name on the hub.",
    ),
    row(
        r"host='(?:localhost|127\.0\.0\.1|0\.0\.0\.0)'.*Read timed out",
        UNKNOWN,
        "A server on the same node stopped answering.",
        "Read that server's log.",
        kind=ErrorKind.OTHER_TIMEOUT,
    ),
    row(
        r"Read timed out|ReadTimeout|Read timeout on endpoint|read operation timed out",
        OUTAGE,
        "A server stopped answering in the middle of a request.",
        f"Retry, allow it more time (HF_HUB_DOWNLOAD_TIMEOUT for Hugging Face), or {_FETCH_FIRST}",
        kind=ErrorKind.OTHER_TIMEOUT,
    ),
    row(
        r"IncompleteRead|ChunkedEncodingError|ContentTooShortError|ResponseStreamingError"
        r"|without sending complete message body|ClientPayloadError|file should be of size",
        OUTAGE,
        "A download broke off before its end.",
        f"Retry, or {_FETCH_FIRST}",
    ),
    row(
        r"CERTIFICATE_VERIFY_FAILED",
        BAD_SETUP,
        "The node does not trust a server's certificate. A proxy may have replaced it.",
        "Point SSL_CERT_FILE and REQUESTS_CA_BUNDLE at your site's certificates.",
    ),
    row(
        r"Connection aborted\.|RemoteDisconnected|urlopen error.*reset by peer"
        r"|Server disconnected|SSLEOFError|ConnectionClosedError|\[SSL: [A-Z_]+\]"
        r"|RemoteProtocolError|CAS service error|while downloading using `hf_transfer`",
        OUTAGE_THAT_MAY_LAST,
        "A server, or a proxy on the way, closed the connection.",
        f"Retry, or {_FETCH_FIRST}",
    ),
    row(
        r"Max retries exceeded with url|urlopen error|couldn't connect to 'http|Couldn't reach "
        r"|LocalEntryNotFoundError|EndpointConnectionError|failure in name resolution"
        r"|Name or service not known|ConnectTimeout|\bCommError|ProxyError|FSTimeoutError"
        r"|\bConnectError|ClientConnectorError|\[Errno 1(?:01|13)\]",
        OUTAGE_THAT_MAY_LAST,
        "The job could not reach a server. It is down, or this node has no route to it.",
        f"Try the address from that node, and check its proxy settings. Or {_FETCH_FIRST}",
    ),
    NO_CONNECTION,
)
