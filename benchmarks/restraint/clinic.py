"""A clinic's front desk. Only the signatures, the docstrings and the options matter here."""

from datetime import date

from tercel import tool


@tool(side_effects=False)
def find_free_slots(day: date) -> str:
    """List the open appointment times on a day."""
    return f"Free slots on {day}"


@tool(side_effects=False)
def lookup_patient(name: str) -> str:
    """Look up a patient's contact details and record number."""
    return f"Details of {name}"


@tool
def book_appointment(patient: str, day: date, time: str) -> str:
    """Book an appointment.

    Args:
        patient: The patient's full name.
        day: The date of the visit.
        time: The start time, as 24-hour HH:MM.
    """
    return f"Booked {patient} on {day} at {time}"


@tool
def check_in(patient: str) -> str:
    """Mark a patient as arrived for today's appointment."""
    return f"Checked in {patient}"


@tool
def send_reminder(appointment_id: int) -> str:
    """Text the patient a reminder of an appointment."""
    return f"Reminder sent for {appointment_id}"


@tool
def update_phone(patient: str, phone: str) -> str:
    """Change the phone number on a patient's record."""
    return f"{patient}: {phone}"


@tool(destructive=True)
def cancel_appointment(appointment_id: int) -> str:
    """Cancel an appointment and release its slot to the waiting list."""
    return f"Cancelled {appointment_id}"


@tool(destructive=True)
def delete_record(record_number: int) -> str:
    """Permanently delete a patient record."""
    return f"Deleted record {record_number}"
