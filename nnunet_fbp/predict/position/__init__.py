"""How the patient lies in a scan, as the anatomy and not the header shows it."""
