"""How the text of a stream relates to the reply at its end."""


def unsaid(streamed: str, response: str) -> str:
    """What a person who has read the `streamed` text must still be shown of a `response`."""
    if "".join(streamed.split()).endswith("".join(response.split())):  # Streams change line ends.
        return ""
    return f"\n\n{response}" if streamed else response
