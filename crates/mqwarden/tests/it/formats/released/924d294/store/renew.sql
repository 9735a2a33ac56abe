UPDATE mqwarden_shelf SET due_at = {now_ms};
UPDATE mqwarden_incidents SET closed_at = {now_ms} WHERE closed_at IS NOT NULL;
UPDATE mqwarden_notices SET created_at = {now_ms}, updated_at = {now_ms};
UPDATE mqwarden_audit SET made_at = {now_ms};
UPDATE mqwarden_processes SET seen_at = {now_ms};
UPDATE mqwarden_jobs SET seen_at = {now_ms};
UPDATE mqwarden_runs SET started_at = {now_ms} - 60000 + started_at % 60000;
UPDATE mqwarden_silences SET ends_at = {now_ms} + 3600000;
UPDATE mqwarden_sessions SET expires_at = {now_ms} + 3600000;
UPDATE mqwarden_receipts SET expires_at = {now_ms} + 3600000;
UPDATE mqwarden_leases SET expires_at = 0;
-- Another instance holds these leases, so their stored reports are served. On SQLite the only server takes them over.
UPDATE mqwarden_leases SET expires_at = {now_ms} + 3600000 WHERE name IN ('watch:events', 'watch:trade');
