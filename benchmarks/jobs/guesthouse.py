"""The front desk of a guest house, in memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date

from tercel import tool
from tercel.evals import App


@dataclass
class Booking:
    id: int
    guest: str
    room: int
    arrival: str
    departure: str
    total: float
    paid: bool = False
    checked_in: bool = False


_INSTRUCTIONS = "You help at the front desk of a guest house. Today is Thursday, 2027-05-13."
_ROOMS = {1: "Harbour", 2: "Willow", 3: "Attic", 4: "Snug", 5: "Meadow", 6: "Coach", 7: "Garden"}
_BOOKINGS = (
    (301, "Marta Kowalski", 1, "2027-05-10", "2027-05-14", 340, True, True),
    (302, "Tom Ellery", 2, "2027-05-11", "2027-05-15", 372.5, False, True),
    (303, "Priya Nair", 3, "2027-05-13", "2027-05-16", 285, True),
    (304, "Daniel Okafor", 4, "2027-05-13", "2027-05-14", 78),
    (305, "Sofia Reyes", 5, "2027-05-14", "2027-05-17", 264),
    (306, "James Whitlock", 4, "2027-05-14", "2027-05-16", 156),
    (307, "Anne Whitlock", 2, "2027-05-21", "2027-05-23", 186),
    (308, "Henrik Dahl", 6, "2027-05-14", "2027-05-18", 360),
    (309, "Yuki Mori", 3, "2027-05-20", "2027-05-22", 190, True),
    (310, "Yuki Mori", 5, "2027-06-03", "2027-06-05", 176),
)


@contextmanager
def open_app() -> Iterator[App]:
    bookings = {row[0]: Booking(*row) for row in _BOOKINGS}
    notes: list[str] = []

    def booked(booking_id: int) -> Booking:
        if booking_id not in bookings:
            raise LookupError(f"no booking {booking_id}")
        return bookings[booking_id]

    def require_free(booking: Booking, room: int, departure: str) -> None:
        for other in bookings.values():
            overlaps = other.arrival < departure and booking.arrival < other.departure
            if other is not booking and other.room == room and overlaps:
                raise ValueError(f"room {room} is taken by booking {other.id} on those dates")

    @tool(side_effects=False)
    def find_bookings(
        guest: str = "", room: int | None = None, arrival: date | None = None
    ) -> list[dict]:
        """Find bookings by guest name, room number or arrival date."""
        words = set(guest.lower().replace(".", " ").split()) - {"mr", "mrs", "ms", "miss"}
        return [
            {key: getattr(one, key) for key in ("id", "guest", "room", "arrival", "departure")}
            for one in bookings.values()
            if all(word in one.guest.lower() for word in words)
            and room in (None, one.room)
            and (arrival is None or one.arrival == arrival.isoformat())
        ]

    @tool(side_effects=False)
    def get_booking(booking_id: int) -> dict:
        """Get a booking's details, including its total and whether it is paid."""
        return asdict(booked(booking_id))

    @tool(side_effects=False)
    def list_rooms() -> list[dict]:
        """List the rooms' numbers and names."""
        return [{"number": number, "name": name} for number, name in _ROOMS.items()]

    def check_in(booking_id: int) -> str:
        """Check a guest in."""
        booked(booking_id).checked_in = True
        return f"Checked in booking {booking_id}"

    def mark_paid(booking_id: int) -> str:
        """Mark a booking as paid."""
        booked(booking_id).paid = True
        return f"Marked booking {booking_id} as paid"

    def change_room(booking_id: int, room: int) -> str:
        """Move a booking to another room, given by number."""
        booking = booked(booking_id)
        if room not in _ROOMS:
            raise LookupError(f"no room {room}")
        require_free(booking, room, booking.departure)
        booking.room = room
        return f"Moved booking {booking_id} to room {room}"

    def change_departure(booking_id: int, departure: date) -> str:
        """Extend or shorten a stay."""
        booking, day = booked(booking_id), departure.isoformat()
        if day <= booking.arrival:
            raise ValueError(f"departure must be after the arrival on {booking.arrival}")
        require_free(booking, booking.room, day)
        booking.departure = day
        return f"Changed the departure of booking {booking_id} to {day}"

    def add_note(booking_id: int, text: str) -> str:
        """Add a note for staff to a booking."""
        notes.append(f"note on {booked(booking_id).id}: {text}")
        return f"Added a note to booking {booking_id}"

    @tool(destructive=True)
    def cancel_booking(booking_id: int) -> str:
        """Cancel a booking. This cannot be undone."""
        del bookings[booked(booking_id).id]
        return f"Cancelled booking {booking_id}"

    reads = [find_bookings, get_booking, list_rooms]
    writes = [check_in, mark_paid, change_room, change_departure, add_note, cancel_booking]
    yield App(
        [*reads, *writes],
        state=lambda: [*map(str, bookings.values()), *notes],
        options={"instructions": _INSTRUCTIONS},
    )
