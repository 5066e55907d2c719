"""A home assistant's tools. Only the signatures and the docstrings matter here."""

from typing import Literal

Room = Literal["kitchen", "bedroom", "living room", "bathroom", "hallway"]


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> str:
    """Get the current weather in a city."""
    return f"Weather in {city}, in {unit}"


def set_timer(minutes: int, label: str | None = None) -> str:
    """Start a countdown timer.

    Args:
        minutes: How long the timer runs.
        label: What the timer is for.
    """
    return f"{label or 'Timer'}: {minutes} min"


def set_alarm(time: str, repeat: Literal["once", "daily", "weekdays", "weekends"] = "once") -> str:
    """Set an alarm for a time of day.

    Args:
        time: The time as 24-hour HH:MM.
        repeat: The days on which it rings.
    """
    return f"Alarm at {time}, {repeat}"


def turn_on_lights(room: Room, brightness: int = 100) -> str:
    """Turn on the lights in a room.

    Args:
        room: The room to light.
        brightness: Percent, from 1 to 100.
    """
    return f"{room}: {brightness}%"


def set_thermostat(celsius: float) -> str:
    """Set the target temperature of the house's heating."""
    return f"Heating to {celsius} °C"


def play_music(title: str, artist: str | None = None) -> str:
    """Play a song or an album."""
    return f"Playing {title}" + (f" by {artist}" if artist else "")


def add_to_shopping_list(items: list[str]) -> str:
    """Add items to the shopping list."""
    return f"Added {', '.join(items)}"


def send_text(contact: str, message: str) -> str:
    """Send a text message to one of the user's contacts."""
    return f"To {contact}: {message}"


def lock_doors() -> str:
    """Lock all the outside doors."""
    return "Locked"
