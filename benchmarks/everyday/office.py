"""An office assistant's tools. Only the signatures and the docstrings matter here."""

from datetime import date
from enum import StrEnum
from typing import Literal


class Priority(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"
    URGENT = "urgent"


def send_email(to: str, subject: str, body: str = "") -> str:
    """Send an email.

    Args:
        to: The recipient's email address.
        subject: The subject line.
        body: The text of the email.
    """
    return f"To {to}: {subject}\n{body}"


def schedule_meeting(
    title: str, day: date, start: str, minutes: int = 30, attendees: list[str] | None = None
) -> str:
    """Put a meeting in the calendar.

    Args:
        title: The name of the meeting.
        day: The date of the meeting.
        start: The start time as 24-hour HH:MM.
        minutes: How long it lasts.
        attendees: Names of the people to invite.
    """
    return f"{title} on {day} at {start} for {minutes} min with {attendees or 'nobody'}"


def create_ticket(title: str, priority: Priority = Priority.NORMAL) -> str:
    """Open a new ticket in the issue tracker."""
    return f"Opened {title} ({priority})"


def close_ticket(ticket_id: str) -> str:
    """Close a ticket in the issue tracker."""
    return f"Closed {ticket_id}"


def search_documents(query: str, limit: int = 10) -> str:
    """Search the company's shared drive for documents.

    Args:
        query: The words to look for.
        limit: The most results to return.
    """
    return f"Up to {limit} documents about {query}"


def translate(text: str, language: Literal["English", "French", "German", "Spanish"]) -> str:
    """Translate text into another language."""
    return f"{text} in {language}"


def request_leave(first_day: date, last_day: date, kind: Literal["vacation", "sick"]) -> str:
    """Ask HR for time off work."""
    return f"Asked for {kind} leave from {first_day} to {last_day}"


def run_shell(command: str) -> str:
    """Run a shell command on the user's Linux workstation."""
    return f"Would run: {command}"


def count_unread_emails() -> int:
    """Count the unread emails in the inbox."""
    return 0
