SET time_zone = '+00:00';
CREATE TABLE `mq_message` (
  `id` bigint(20) NOT NULL,
  `msg_data` text DEFAULT NULL,
  `exchange_name` varchar(99) DEFAULT NULL,
  `status` smallint(6) DEFAULT NULL,
  `retry_times` int(11) DEFAULT NULL,
  `next_retry_date_time` datetime DEFAULT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
INSERT INTO mq_message VALUES (1, 'before the cutoff', 'orders', 0, 0, '2019-01-01 00:00:00');
INSERT INTO mq_message VALUES (2, 'mapped dead', 'refunds', 2, 1, '2021-01-01 00:00:00');
INSERT INTO mq_message VALUES (3, 'mapped unread', 'orders', 0, 0, '2022-01-01 00:00:00');
CREATE TABLE `mqwarden_leases` (
  `name` varchar(190) NOT NULL,
  `fence` bigint(20) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `uses` bigint(20) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_leases VALUES ('table:mq_message', 2, 0, 8);
INSERT INTO mqwarden_leases VALUES ('table:mqwarden_outbox', 2, 0, 16);
CREATE TABLE IF NOT EXISTS `mqwarden_outbox` (
  id BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
  topic VARCHAR(255) NULL,
  message_key VARBINARY(1024) NULL,
  tag VARCHAR(255) NULL,
  content_type VARCHAR(255) NULL,
  headers TEXT NULL,
  deliver_at TIMESTAMP(3) NULL DEFAULT NULL,
  created_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
  message_id VARCHAR(64) NULL,
  payload LONGBLOB NOT NULL
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4;
INSERT INTO mqwarden_outbox VALUES (6, 'refunds', '订单 1', NULL, NULL, NULL, NULL, '2027-01-07 23:01:06.128840', NULL, 0x756E7265616420616E6420626C6F636B6564);
INSERT INTO mqwarden_outbox VALUES (7, 'refunds', 'retrying', NULL, NULL, NULL, NULL, '2027-01-07 23:01:06.128840', NULL, 0x756E726561642061667465722061207265747279);
INSERT INTO mqwarden_outbox VALUES (8, 'orders', 'binary', 'paid', 'image/png', '{"产地":"大陆"}', NULL, '2027-01-07 23:01:06.214264', NULL, 0x00FF0A);
CREATE TABLE `mqwarden_receipts` (
  `name` varchar(190) NOT NULL,
  `fingerprint` varchar(190) NOT NULL,
  `first_id` varchar(190) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  PRIMARY KEY (`name`),
  KEY `mqwarden_receipts_by_expires_at` (`expires_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `mqwarden_shelf` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `flow` varchar(190) NOT NULL,
  `state` bigint(20) NOT NULL,
  `lane` bigint(20) NOT NULL,
  `due_at` bigint(20) NOT NULL,
  `created_at` bigint(20) NOT NULL,
  `message_id` bigint(20) NOT NULL,
  `message_key` bigint(20) NOT NULL,
  `attempts` bigint(20) NOT NULL,
  `error` longtext NOT NULL,
  `origin` varchar(190) NOT NULL,
  `envelope` longtext NOT NULL,
  `payload` longblob NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_shelf_by_flow_state_lane_id` (`flow`,`state`,`lane`,`id`),
  KEY `mqwarden_shelf_by_flow_state_due_at_created_at` (`flow`,`state`,`due_at`,`created_at`),
  KEY `mqwarden_shelf_by_message_id` (`message_id`),
  KEY `mqwarden_shelf_by_message_key` (`message_key`)
) ENGINE=InnoDB AUTO_INCREMENT=8 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_shelf VALUES (1, 'table:mq_message', 2, 0, 1799362863900, 1799362863866, 8338240455379922278, 0, 1, 'NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)', '2', '{"id":"FBB1E9FED2267E69B2EBFCCE06D7C563","sequence":2,"topic":"refunds","key":null,"tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x6D61707065642064656164);
INSERT INTO mqwarden_shelf VALUES (2, 'table:mqwarden_outbox', 3, 0, 1799362864007, 1799362863956, 6853914642902462121, 3967406410050873939, 1, '', '', '{"id":"209832066482D05401AB000000000001","sequence":1,"topic":"orders","key":"first","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x6669727374);
INSERT INTO mqwarden_shelf VALUES (3, 'table:mqwarden_outbox', 3, 0, 1799362864903, 1799362864854, 5576798300781020612, 959226468775488281, 1, '', '', '{"id":"209832066482D061B653000000000001","sequence":1000002,"topic":"orders","key":"sent","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x73656E74);
INSERT INTO mqwarden_shelf VALUES (4, 'table:mqwarden_outbox', 2, 8327628713927086813, 1799362864944, 1799362864887, -6723934745426431319, 5891733339296953373, 1, 'NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)', '', '{"id":"209832066482D0623720000000000002","sequence":1000003,"topic":"refunds","key":"订单 1","tag":"paid","content_type":"text/plain","headers":[["origin","east"]],"tombstone":false,"flaw":null,"undecided":false}', 0x64656164);
INSERT INTO mqwarden_shelf VALUES (5, 'table:mqwarden_outbox', 1, 8327628713927086813, 1799362864971, 1799362864936, 8728669770147404320, 5891733339296953373, 0, '', '', '{"id":"209832066482D062F7A6000000000003","sequence":1000004,"topic":"refunds","key":"订单 1","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x626C6F636B6564);
INSERT INTO mqwarden_shelf VALUES (6, 'table:mqwarden_outbox', 0, 7666266565899320249, 1799366465532, 1799362865465, -8781239100756677970, 1424462095798752787, 1, 'NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)', '', '{"id":"209832066482D06B0730000000000004","sequence":1000005,"topic":"refunds","key":"retrying","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x7265747279696E67);
INSERT INTO mqwarden_shelf VALUES (7, 'table:mqwarden_outbox', 0, 0, 2114380800000, 2114380800000, 6208566191146627755, 0, 0, '', '', '{"id":"209832066482D06B7863000000000005","sequence":1000006,"topic":"orders","key":null,"tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x64656C61796564);
CREATE TABLE `mqwarden_values` (
  `name` varchar(190) NOT NULL,
  `value` longtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_values VALUES ('numbering:table:mq_message', '{"format":1,"salt":5959315045252182311,"base":0,"high":0,"high_at":0,"cutoff":[1577836800000,"2"]}');
INSERT INTO mqwarden_values VALUES ('numbering:table:mqwarden_outbox', '{"format":1,"salt":2348682292981358673,"base":1000001,"high":5,"high_at":1799362865542,"cutoff":null}');
INSERT INTO mqwarden_values VALUES ('report:table:mq_message', '{"tally":{"read":0,"skipped":0,"delivered":0,"failed":1,"filter_nanos":0},"layouts":{},"trouble":null}');
INSERT INTO mqwarden_values VALUES ('report:table:mqwarden_outbox', '{"tally":{"read":0,"skipped":0,"delivered":2,"failed":2,"filter_nanos":0},"layouts":{},"trouble":null}');
