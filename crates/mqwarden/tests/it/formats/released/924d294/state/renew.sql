UPDATE mqwarden_notices SET created_at = {now_ms}, updated_at = {now_ms};
UPDATE mqwarden_leases SET expires_at = 0;
