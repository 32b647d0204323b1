"""A CUDA graph cannot wait for the host, so a kernel of one thread looks at the checks' status there, and asserts."""

from collections.abc import Sequence

ASSERTION_ENTRY = "assert_no_fault"


def string_literal(text: str) -> str:
    """For C++, in ASCII."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'


def assertion_kernel(messages: Sequence[str]) -> str:
    tests = (f"    assert(*status != {at} && {string_literal(text)});" for at, text in enumerate(messages, 1))
    return "\n".join([f'extern "C" __global__ void {ASSERTION_ENTRY}(const unsigned* status) {{', *tests, "}"])
