"""A calendar in memory. It is held back: whoever tunes the router leaves this file unread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from typing import Literal

from tercel import tool
from tercel.evals import App

_EVENTS = [
    ("ev_31", "Team standup", "2027-03-09T09:30", 15, "Room 2B", "me", "accepted"),
    ("ev_32", "Dentist", "2027-03-09T14:20", 40, "118 Mill Road", "me", "accepted"),
    ("ev_47", "Vendor demo", "2027-03-10T11:00", 60, "online", "Rosa Lind", "pending"),
    ("ev_48", "Budget review", "2027-03-10T15:00", 90, "Room 4A", "me", "accepted"),
    ("ev_52", "Interview: Anil Rao", "2027-03-11T10:00", 45, "Room 1C", "me", "accepted"),
    ("ev_53", "Interview: Mei Tan", "2027-03-11T13:00", 45, "Room 1C", "me", "accepted"),
    ("ev_60", "Quarterly planning", "2027-03-15T09:00", 135, "Room 4A", "Jon Weiss", "pending"),
    ("ev_64", "Gym", "2027-03-16T07:00", 60, "Riverside", "me", "accepted"),
    ("ev_65", "Gym", "2027-03-18T07:00", 60, "Riverside", "me", "accepted"),
    ("ev_66", "Gym", "2027-03-20T08:00", 60, "Riverside", "me", "accepted"),
]
_FIELDS = ("id", "title", "start", "minutes", "location", "organiser", "response")
_CONTACTS = {
    "Rosa Lind": "rosa.lind@example.com",
    "Jon Weiss": "jweiss@example.com",
    "Kofi Mensah": "k.mensah@example.org",
}


@contextmanager
def open_app() -> Iterator[App]:
    events = {row[0]: dict(zip(_FIELDS, row, strict=True)) for row in _EVENTS}
    guests: list[str] = []

    def get(event_id: str) -> dict:
        if event_id not in events:
            raise LookupError(f"no event with id {event_id}")
        return events[event_id]

    def own(event_id: str) -> dict:
        if (event := get(event_id))["organiser"] != "me":
            raise PermissionError(f"only the organiser, {event['organiser']}, can change it")
        return event

    @tool(side_effects=False)
    def list_events(day: date) -> list[dict]:
        """List the events on a day."""
        return [dict(event) for event in events.values() if event["start"].startswith(str(day))]

    @tool(side_effects=False)
    def search_events(query: str) -> list[dict]:
        """Find upcoming events by title."""
        words = query.lower().split()
        return [dict(e) for e in events.values() if all(w in e["title"].lower() for w in words)]

    @tool(side_effects=False)
    def find_contact(name: str) -> list[dict]:
        """Look up a contact's email address."""
        return [{"name": n, "email": e} for n, e in _CONTACTS.items() if name.lower() in n.lower()]

    def create_event(title: str, start: datetime, minutes: int = 60) -> str:
        """Add an event to the calendar."""
        event_id = f"ev_{max(int(key[3:]) for key in events) + 1}"
        row = (event_id, title, f"{start:%Y-%m-%dT%H:%M}", minutes, "", "me", "accepted")
        events[event_id] = dict(zip(_FIELDS, row, strict=True))
        return f"Created {title} ({event_id}) at {start:%Y-%m-%d %H:%M}"

    def move_event(event_id: str, start: datetime) -> str:
        """Reschedule an event."""
        own(event_id)["start"] = f"{start:%Y-%m-%dT%H:%M}"
        return f"Moved {get(event_id)['title']} to {start:%Y-%m-%d %H:%M}"

    @tool(destructive=True)
    def cancel_event(event_id: str) -> str:
        """Cancel an event and remove it from the calendar."""
        return f"Cancelled {events.pop(own(event_id)['id'])['title']}"

    def invite(event_id: str, email: str) -> str:
        """Invite someone to an event."""
        if "@" not in email:
            raise ValueError(f"{email} is not an email address")
        guests.append(f"guest of {own(event_id)['id']}: {email}")
        return f"Invited {email} to {get(event_id)['title']}"

    def respond(event_id: str, response: Literal["accepted", "declined"]) -> str:
        """Accept or decline an invitation."""
        get(event_id)["response"] = response
        return f"{response.capitalize()} {get(event_id)['title']}"

    reads = [list_events, search_events, find_contact]
    yield App(
        [*reads, create_event, move_event, cancel_event, invite, respond],
        state=lambda: [*map(str, events.values()), *guests],
        options={"instructions": "Today is Monday 8 March 2027."},
    )
