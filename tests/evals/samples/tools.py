from pathlib import Path
from typing import Literal


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> str:
    """Get the current weather in a city."""
    return f"Mild in {city}"


def set_timer(minutes: int, label: str | None = None) -> str:
    """Start a countdown."""
    if minutes > 600:
        raise ValueError("that is too long")
    return f"{minutes} min"


def save_note(path: str, text: str = "") -> str:
    """Write a note to a file."""
    Path(path).write_text(text)
    return "saved"
