UPDATE mqwarden_shelf SET due_at = {now_ms};
UPDATE mqwarden_leases SET expires_at = 0;
