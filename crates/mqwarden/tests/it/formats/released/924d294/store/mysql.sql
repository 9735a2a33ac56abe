CREATE TABLE `mqwarden_accounts` (
  `name` varchar(190) NOT NULL,
  `secret_hash` varchar(190) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`name`),
  KEY `mqwarden_accounts_by_secret_hash` (`secret_hash`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_accounts VALUES ('dashboard', 'd07f963c2bb7a3cc74a910e51ca0075b194da412a93737881f105a55156a988f', '{"name":"dashboard","is_token":true,"grant":{"role":"editor","scope":["billing*"]},"created_at":"2027-01-07T23:01:46.376622024Z"}');
INSERT INTO mqwarden_accounts VALUES ('用户', '$argon2id$v=19$m=19456,t=2,p=1$5K2JXKhmzChfNz9BpXFO1A$9BhI5LtIgI+4IDuvesqXeIf1qw+Hu7Q1ZRsYM6mDCec', '{"name":"用户","is_token":false,"grant":{"role":"viewer","scope":[]},"created_at":"2027-01-07T23:01:46.36349862Z"}');
CREATE TABLE `mqwarden_audit` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `made_at` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_audit_by_made_at` (`made_at`)
) ENGINE=InnoDB AUTO_INCREMENT=10 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_audit VALUES (1, 1799362906055, '{"at":"2027-01-07T23:01:46.055034311Z","actor":"(shell: )","action":"link.create","subject":"","detail":""}');
INSERT INTO mqwarden_audit VALUES (2, 1799362906247, '{"at":"2027-01-07T23:01:46.247217386Z","actor":"(admin_token)","action":"rule.create","subject":"订单-*","detail":"{\\"cluster\\":\\"trade\\",\\"groups\\":\\"订单-*\\",\\"max_age\\":\\"5m\\",\\"max_lag\\":5,\\"min_consumers\\":2,\\"name\\":\\"orders\\",\\"notify\\":[\\"ops\\"],\\"topic\\":\\"orders\\"}"}');
INSERT INTO mqwarden_audit VALUES (3, 1799362906363, '{"at":"2027-01-07T23:01:46.363483362Z","actor":"(admin_token)","action":"user.set","subject":"用户","detail":"viewer"}');
INSERT INTO mqwarden_audit VALUES (4, 1799362906376, '{"at":"2027-01-07T23:01:46.37661422Z","actor":"(admin_token)","action":"token.create","subject":"dashboard","detail":"editor billing*"}');
INSERT INTO mqwarden_audit VALUES (5, 1799362906518, '{"at":"2027-01-07T23:01:46.518929694Z","actor":"用户","action":"session.create","subject":"127.0.0.1","detail":""}');
INSERT INTO mqwarden_audit VALUES (6, 1799362906532, '{"at":"2027-01-07T23:01:46.532991485Z","actor":"(admin_token)","action":"silence.create","subject":"* / 静默*","detail":"300d migration"}');
INSERT INTO mqwarden_audit VALUES (7, 1799362906743, '{"at":"2027-01-07T23:01:46.743708271Z","actor":"(shell: )","action":"filter.upload","subject":"fruit","detail":"version 1"}');
INSERT INTO mqwarden_audit VALUES (8, 1799362906774, '{"at":"2027-01-07T23:01:46.77431496Z","actor":"(admin_token)","action":"process.pause","subject":"worker@host-1","detail":""}');
INSERT INTO mqwarden_audit VALUES (9, 1799362906780, '{"at":"2027-01-07T23:01:46.780244209Z","actor":"(admin_token)","action":"process.restart","subject":"worker@host-1","detail":""}');
CREATE TABLE `mqwarden_budgets` (
  `name` varchar(190) NOT NULL,
  `sends` longtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_budgets VALUES ('sign-in:address:12c', '[1799362906394]');
INSERT INTO mqwarden_budgets VALUES ('sign-in:name:0d0', '[]');
INSERT INTO mqwarden_budgets VALUES ('turn:0c95c7ece1ce1a9750275ef1c6d7ad6b', '[1799362906764]');
CREATE TABLE `mqwarden_filters` (
  `id` varchar(190) NOT NULL,
  `name` varchar(190) NOT NULL,
  `version` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_filters_by_name_version` (`name`,`version`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_filters VALUES ('fruit@1', 'fruit', 1, '{"name":"fruit","version":1,"kind":"expression","source":"产地 = \'大陆\'","by":"(shell: )","at":"2027-01-07T23:01:46.743695738Z"}');
CREATE TABLE `mqwarden_format` (
  `version` bigint(20) NOT NULL
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_format VALUES (1);
CREATE TABLE `mqwarden_history` (
  `name` varchar(190) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `points` longblob NOT NULL,
  PRIMARY KEY (`name`),
  KEY `mqwarden_history_by_expires_at` (`expires_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_history VALUES ('trade:0:171:30000', 4102444800000, 0x01D6EADDF5CDD9D789CF0106000001E80701C801010000C03F010000A24107010101E90701C9010100002040010000AA4108020201EA0701CA010100006040010000B24109030301EB0701CB010100009040010000BA410A040401EC0701CC01010000B040010000C2410B050501ED0701CD01010000D040010000CA410C);
INSERT INTO mqwarden_history VALUES ('trade:1:171:30000', 4102444800000, 0x01D6EADDF5CDD9D789CF0106000001E80701C801010000C03F010000A24107010101E90701C9010100002040010000AA4108020201EA0701CA010100006040010000B24109030301EB0701CB010100009040010000BA410A040401EC0701CC01010000B040010000C2410B050501ED0701CD01010000D040010000CA410C);
INSERT INTO mqwarden_history VALUES ('trade:2:171:30000', 4102444800000, 0x01D6EADDF5CDD9D789CF0106000001E80701C801010000C03F010000A24107010101E90701C9010100002040010000AA4108020201EA0701CA010100006040010000B24109030301EB0701CB010100009040010000BA410A040401EC0701CC01010000B040010000C2410B050501ED0701CD01010000D040010000CA410C);
CREATE TABLE `mqwarden_incidents` (
  `id` varchar(190) NOT NULL,
  `cluster` varchar(190) NOT NULL,
  `subject` bigint(20) NOT NULL,
  `opened_at` bigint(20) NOT NULL,
  `closed_at` bigint(20) DEFAULT NULL,
  `acknowledgement` longtext NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_incidents_by_closed_at_opened_at_cluster` (`closed_at`,`opened_at`,`cluster`),
  KEY `mqwarden_incidents_by_subject_opened_at` (`subject`,`opened_at`),
  KEY `mqwarden_incidents_by_opened_at` (`opened_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_incidents VALUES ('0000000000000001', 'trade', 7460687112205744811, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000001","key":{"cluster":"trade","group":"billing","kind":"consumption"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"group":{"summary":{"name":"sample name","verdict":"lagging","evidence":[{"within_limits":{"waiting":2}}],"breaches":[{"lag":{"seen":3,"max":4}}],"unchecked":["max_age"],"marginal":true,"topics":["orders"],"consumers":5,"lag":6,"partial":true,"age":{"secs":7,"nanos":500000000},"age_partial":true,"consume_rate":8.5,"produce_rate":9.5,"retry_backlog":10,"dead_letters":11,"lost":12,"waited":{"secs":13,"nanos":500000000},"abandoned":true},"thresholds":{"min_consumers":14,"max_lag":15,"max_age":{"secs":16,"nanos":500000000}}}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000002', 'events', 5301494334662665947, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000002","key":{"cluster":"events","group":null,"kind":"outage"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"cluster":{"error":"sample error"}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000003', 'store', 42887582926474492, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000003","key":{"cluster":"store","group":null,"kind":"outage"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"store":{"error":"sample error","stuck":["sample stuck"]}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000004', 'processes', 6205060183679764934, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000004","key":{"cluster":"processes","group":"worker@host-1","kind":"restarts"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"restarts":{"state":{"held":{"cause":{"silent":{"lasted":{"secs":2,"nanos":500000000}}},"hold":{"unreadable":"sample unreadable"}}},"alarm":"critical","restarts":3,"budget":4,"last_restart_at":"2027-01-01T00:00:05.25Z","evidence_file":"state/evidence.txt","failure":"sample failure"}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000005', 'routes', 756388303293309666, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000005","key":{"cluster":"routes","group":"fruit","kind":"dead_letters"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"flow":{"counts":{"waiting":2,"oldest":"2027-01-01T00:00:03.25Z","retrying":4,"behind":5,"delayed":6,"dead":7,"reason":"sample reason"},"trouble":"sample trouble","tally":{"read":8,"skipped":9,"delivered":10,"failed":11,"filter_nanos":12}}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000006', 'jobs', 8363956315817515703, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000006","key":{"cluster":"jobs","group":"backup","kind":"run"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"run":{"run":{"id":"sample id","job":"backup","title":"订单同步","host":"host-1","started_at":"2027-01-01T00:00:02.25Z","seen_at":"2027-01-01T00:00:03.25Z","ended_at":"2027-01-01T00:00:04.25Z","duration":{"secs":5,"nanos":500000000},"outcome":"failed","exit":{"status":6},"figures":{"read":7,"written":8,"dirty":9,"bytes":10,"rows_per_second":11,"bytes_per_second":12,"waited_for_reader":{"secs":13,"nanos":500000000},"waited_for_writer":{"secs":14,"nanos":500000000}},"cause":"sample cause","output_file":"state/run.log","output":["sample output"],"pinged":true,"told":true},"concerns":[{"rows":{"usual":15}}]}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('0000000000000007', 'jobs', 8363956315817515703, 1798761604250, 1798761605250, '{"by":"operator","at":"2027-01-01T00:00:02.25Z"}', '{"id":"0000000000000007","key":{"cluster":"jobs","group":"backup","kind":"schedule"},"opened_at":"2027-01-01T00:00:02.25Z","closed_at":"2027-01-01T00:00:03.25Z","detail":{"schedule":{"not_started":{"due":"2027-01-01T00:00:02.25Z","unwatched":true}}},"gravity":"critical","told":[{"email":"ops@example.com"}],"told_at":"2027-01-01T00:00:04.25Z"}');
INSERT INTO mqwarden_incidents VALUES ('962f4c2f9e50d437', 'outboxes', -7665059308682862520, 1799362909145, NULL, '', '{"id":"962f4c2f9e50d437","key":{"cluster":"outboxes","group":"web","kind":"dead_letters"},"opened_at":"2027-01-07T23:01:49.145876035Z","closed_at":null,"detail":{"flow":{"counts":{"waiting":1,"oldest":"2027-01-07T23:01:46.938Z","retrying":0,"behind":1,"delayed":0,"dead":1,"reason":"NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)"},"trouble":null,"tally":{"read":0,"skipped":0,"delivered":1,"failed":1,"filter_nanos":0}}},"gravity":"warning","told":[{"channel":"ops"}],"told_at":"2027-01-07T23:01:49.145876035Z"}');
INSERT INTO mqwarden_incidents VALUES ('a999bff9261f9b73', 'jobs', 8363956315817515703, 1799362906680, NULL, '', '{"id":"a999bff9261f9b73","key":{"cluster":"jobs","group":"backup","kind":"run"},"opened_at":"2027-01-07T23:01:46.680645782Z","closed_at":null,"detail":{"run":{"run":{"id":"20270107T230146590Z-4b11bd75","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.590475232Z","seen_at":"2027-01-07T23:01:46.673901117Z","ended_at":"2027-01-07T23:01:46.630910628Z","duration":{"secs":0,"nanos":40435396},"outcome":"failed","exit":null,"figures":{"read":null,"written":3,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":"disk","output_file":null,"output":[],"pinged":true,"told":false},"concerns":[{"failures":1}]}},"gravity":"critical","told":[{"channel":"ops"}],"told_at":"2027-01-07T23:01:46.680645782Z"}');
CREATE TABLE `mqwarden_jobs` (
  `name` varchar(190) NOT NULL,
  `running` bigint(20) NOT NULL,
  `seen_at` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_jobs VALUES ('backup', 0, 1799362906673, '{"latest":{"id":"20270107T230146590Z-4b11bd75","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.590475232Z","seen_at":"2027-01-07T23:01:46.673901117Z","ended_at":"2027-01-07T23:01:46.630910628Z","duration":{"secs":0,"nanos":40435396},"outcome":"failed","exit":null,"figures":{"read":null,"written":3,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":"disk","output_file":null,"output":[],"pinged":true,"told":false},"ended":{"id":"20270107T230146590Z-4b11bd75","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.590475232Z","seen_at":"2027-01-07T23:01:46.673901117Z","ended_at":"2027-01-07T23:01:46.630910628Z","duration":{"secs":0,"nanos":40435396},"outcome":"failed","exit":null,"figures":{"read":null,"written":3,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":"disk","output_file":null,"output":[],"pinged":true,"told":false},"succeeded_at":"2027-01-07T23:01:46.561764191Z","longest":{"secs":0,"nanos":0}}');
CREATE TABLE `mqwarden_leases` (
  `name` varchar(190) NOT NULL,
  `fence` bigint(20) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  `uses` bigint(20) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_leases VALUES ('flows', 2, 0, 7);
INSERT INTO mqwarden_leases VALUES ('history:events', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('history:outboxes', 2, 0, 11);
INSERT INTO mqwarden_leases VALUES ('history:tasks', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('history:trade', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('housekeeping', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('job:backup', 3, 0, 9);
INSERT INTO mqwarden_leases VALUES ('jobs', 2, 0, 7);
INSERT INTO mqwarden_leases VALUES ('notices:ops', 2, 0, 10);
INSERT INTO mqwarden_leases VALUES ('on-stall:events', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('on-stall:tasks', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('on-stall:trade', 2, 0, 5);
INSERT INTO mqwarden_leases VALUES ('outbox:web', 2, 0, 12);
INSERT INTO mqwarden_leases VALUES ('processes', 2, 0, 6);
INSERT INTO mqwarden_leases VALUES ('route:fruit', 2, 0, 9);
INSERT INTO mqwarden_leases VALUES ('watch:events', 2, 0, 7);
INSERT INTO mqwarden_leases VALUES ('watch:outboxes', 2, 0, 7);
INSERT INTO mqwarden_leases VALUES ('watch:tasks', 2, 0, 7);
INSERT INTO mqwarden_leases VALUES ('watch:trade', 2, 0, 7);
CREATE TABLE `mqwarden_loops` (
  `name` varchar(190) NOT NULL,
  `state` longblob NOT NULL,
  `report` longblob NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_loops VALUES ('watch:events', 0x28B52FFD604002550D00F618492240893807B8DAC26E9169D28C5976629D0184932C033801548B4F090CF64645515C103C003E003F004F83BE7BB9790C3D23A277AF41E6982D4B8FB08C6BCFB3829EB7E0B1F27CF332FCAE5F1AF4E02ECC81FE58E8BB80D9D3B8E6384DF943DF50F4B8F923CF1978321819198A85360C3E19116E8B0C781D0F0EACF34CF03A9AB3CCF2732386BC043125FA7E8EB92742DFCB36B3B0B183E741BFAE39DB4C79267AC66D4FA831EC981816B2D6522B635A7A862DF354A8C630813828C7A0866E97E544A5412D9CC6069EC812314B3D51BBB73C95D27783CCA06752FA851841C366CE41315E20590009511E312A9683B795F74C2C7DAFE33D0DB7DB2E4A60C60F7A162216D7BAD1B8D6DD9EE705920570589A92A614A05241A50262A5753D6B281203B2540A3620500241682A6F8951E1DDBD74D8B1E1269260ACC4C7FA88BC4CA455CB6AD1310F9B5338D91350353DB4C52FD8062E87D1609D50898A79141C0E871AB6411F33B024CF2E87DAF22C13CB28F8B08DF6D9DDD63282DA9A7905F80532E4C650D40920CCA82509E26C0610EBD1E49985CA388E83418019EE4DDB1BFBA37234B4DA56B003, 0x28B52FFD6009038D100076DF5721406BDB06FB3A655DEA69A9B567B3F4F6C5EB70189E47B162E0BFF5764D866100204C004E004E00CF394B392CF2AE9769DD38AEE570BE5BF71E9F4391778D958F88BC53D6BD21CFB4F68E37502000481E47013A0EE838082007F2FCD3242DB32AEE78650E94793EB1628E778F37619F5FA6FC86CA6A69C677D164914FCB288BA0B013905F507654E479D72DBA1641D1EDC693C8A754C13DC5D44A58213CA5B00A6F5209BB2CBA9E7F8A4ABD09C72FACD6520CAD8C39AE715A2F47C6F34DDAEFF9DE8816F946F573C7875B626DA8026102E59F6BEB8840EFED4A926E3A2228BFB4C528DA4818FA6D23C549AD9BA302E040F97DDA49B28B12A8D7DA1C07502099E3B8294746EAF6856ADA3BAED32FBF020FE36130108B0592401853FD8E0824BFDC1084ECF1409E628CA09715DAF1AC943DBFABF5F1194079E55685D55100E51736B1CA37E86AB8A9870EF9A492C7AB02BA35C7A30342832D23502410083A1E46A8F12453CC10228A66448182A8313002428C72B4071190A5638C44D24C510D070C39DE1F6C1B6CBFCC6672FD1250033D443C12F7D8830DF481DB5103AA4E70E49434BB9E891CA7231D0A3BD8394C91B7FF840542F2F511603F354A7D194EA0BB501707BD0088A6CD39BE89B7FB3894C184037F1A1F57CFE272F421ADF4930DE185D0F5616AFB2E8C2D992876DFD79D71DF665C9D5682F14D9CE33CF20F8FB67134982FB601A3E1402A5C95E55C15);
INSERT INTO mqwarden_loops VALUES ('watch:outboxes', 0x28B52FFD00485D0500120E281D70B56D0384C663139916FA4A5BF1E57F43B4AAFA63E8C6A93C80AA2704EFB97CB30A2C1B058342DD4839BEF74CBE571D7534F93EB4EFF2881E58DBD8A3C9B71E562928D556EDA89D4E921FE0C3BB146547C289E2680A00A22808C120BF10B33EBE9752537944133AC9D190E57534794495D66A8FA3C9B75AC410E3B38E26AFEB04F45D9EF54977F965537224DCD0E5837C1F682DBBCB1BBADCE57BB565C35D0200C3B107219B66, 0x28B52FFD00480D0C00F61C522250699C0348386422926DA55F164D6577E95FB79D990AC181FA112BF5E024666642084B004500470050E47CBBEEBD9A9043426040F2CFB1F2D5917F6BDF1BF9C73978750343920C2010C44120E01048E4C883A1007100200700C270189E87CAB065D6F5AECEB83D577F9BE01A18DDF31B29BF11BCDB14A0E3C2534501B6E7176A94E936C737F2EC1A6C8CDD7A43C9EFE2650D61AFCE0BC70FC7E7E16AAC17E1EACD2EF28CD6288AEF0D25FFA4E8DAB95A94FCEB7D5C375750D0EB8DE263B7AE9637BBB8927FAB490E5EED83F4200F2937A735BA5AFE7A215C8861BA8C592C33091A5DDDE106353DB89267FBAC552C8EAB58BADD5C2DD374B88C025BC8D1AD42D3322D0ABB061B6C959A68A3ABE549E2EA480C248944822879A9357C57D3C68679B6EC186BA357D3C116365D5C1D79F81CE4A06769C3301A6EAFC85C4B509B61D6D175B4C156C9D113002123C18C3BF7543BC1997278D1BA71B7F7C7BEA148376559AAC90919100A111F32006CB48B8CF637625288E508209922A9628E01);
INSERT INTO mqwarden_loops VALUES ('watch:trade', 0x28B52FFD604002550D00F618492240893807B8DAC26E9169D28C5976629D0184932C033801548B4F090CF64645515C103C003E003F004F83BE7BB9790C3D23A277AF41E6982D4B8FB08C6BCFB3829EB7E0B1F27CF332FCAE5F1AF4E02ECC81FE58E8BB80D9D3B8E6384DF943DF50F4B8F923CF1978321819198A85360C3E19116E8B0C781D0F0EACF34CF03A9AB3CCF2732386BC043125FA7E8EB92742DFCB36B3B0B183E741BFAE39DB4C79267AC66D4FA831EC981816B2D6522B635A7A862DF354A8C630813828C7A0866E97E544A5412D9CC6069EC812314B3D51BBB73C95D27783CCA06752FA851841C366CE41315E20590009511E312A9683B795F74C2C7DAFE33D0DB7DB2E4A60C60F7A162216D7BAD1B8D6DD9EE705920570589A92A614A05241A50262A5753D6B281203B2540A3620500241682A6F8951E1DDBD74D8B1E1269260ACC4C7FA88BC4CA455CB6AD1310F9B5338D91350353DB4C52FD8062E87D1609D50898A79141C0E871AB6411F33B024CF2E87DAF22C13CB28F8B08DF6D9DDD63282DA9A7905F80532E4C650D40920CCA82509E26C0610EBD1E49985CA388E83418019EE4DDB1BFBA37234B4DA56B003, 0x28B52FFD605105CD1100D69F5B24406D9B03BFE4695219A3A508B491EC2EACF9B7C7DA579712631EBF1746F477330C0300014E0051005200EAF95538F44F7304F6E3D91AF4F40DBBF919250DFD03DFBEE742FF287E3EA18F40189F6F6828018A26C9424A1429510C2889727D5C66F17BAB9EE71D5CE488827DFD7A2CF23CAFED783DBB7D9F08303E19EAA86FFB58D3CBB959C6A15F1C510C510F12D047AC7B36F48FF969B631442DF7236268640BF144E658631E834406C1EAF1620FDC34DB145BCD0FCF378FB5C6247A9D831E0782DD3C97A8393E500B90876357D0602C94943C9343EFB08ECF337A70BD7D6C232523E9E303DB739162E4C6ACE5F55492BE812DA2F6C14874E44E0A5AB09D672320497A8EDB0CC3CD16B0D8EB3C0972401DF43CA89ECB6A78077302D1122DCBC2E15812100C001814160E14003252188A73ACE373A1E8F9412529FC4C94C89C2B687E10F0F9C7D65DCF0DF6332248FA7DBDEAB1E740D247F07A4C3FB1CD7990C5A4D02FC6C4C74CA0A1F37C52044CA8012153CC10228A68B4C0348D013002428C62A51E12A01531C942644483289AB1B0E57FD66C52490609C57750421BF5247F894235A98B9D1AE35157EFC99452CE2F02DCD093C7B3E0DEFD58439FB6DDEE7FEF944E6E258DBECF50C6218F8E821DEE3C9FC2D37FBC0502FDD208587F07EA7B8B91606141FB0ECE005D0DD273E513D36D1BCACBC371FFB01E1D6F8BB3169058BD137FE3374765C22CF65C187A32582C01171683D37666D5BFB20C2262E3BC09B1503F027A1B54F01D588DBA44784F85ABBA795705);
CREATE TABLE `mqwarden_notices` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `incident` varchar(190) NOT NULL,
  `queue` varchar(190) NOT NULL,
  `address` longtext NOT NULL,
  `state` varchar(190) NOT NULL,
  `attempts` bigint(20) NOT NULL,
  `error` longtext NOT NULL,
  `created_at` bigint(20) NOT NULL,
  `updated_at` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_notices_by_state_queue_updated_at` (`state`,`queue`,`updated_at`),
  KEY `mqwarden_notices_by_incident` (`incident`),
  KEY `mqwarden_notices_by_created_at` (`created_at`)
) ENGINE=InnoDB AUTO_INCREMENT=13 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_notices VALUES (2, 'a999bff9261f9b73', 'ops', '', 'sent', 1, 'HTTP 503 {}', 1799362906680, 1799362911785, '{"incident":"a999bff9261f9b73","key":{"cluster":"jobs","group":"backup","kind":"run"},"event":"opened","opened_at":"2027-01-07T23:01:46.680645782Z","at":"2027-01-07T23:01:46.680645782Z","detail":{"run":{"run":{"id":"20270107T230146590Z-4b11bd75","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.590475232Z","seen_at":"2027-01-07T23:01:46.673901117Z","ended_at":"2027-01-07T23:01:46.630910628Z","duration":{"secs":0,"nanos":40435396},"outcome":"failed","exit":null,"figures":{"read":null,"written":3,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":"disk","output_file":null,"output":[],"pinged":true,"told":false},"concerns":[{"failures":1}]}},"at_mobiles":[]}');
INSERT INTO mqwarden_notices VALUES (5, '962f4c2f9e50d437', 'ops', '', 'parked', 1, 'status 400', 1799362909145, 1799362911785, '{"incident":"962f4c2f9e50d437","key":{"cluster":"outboxes","group":"web","kind":"dead_letters"},"event":"opened","opened_at":"2027-01-07T23:01:49.145876035Z","at":"2027-01-07T23:01:49.145876035Z","detail":{"flow":{"counts":{"waiting":1,"oldest":"2027-01-07T23:01:46.938Z","retrying":0,"behind":1,"delayed":0,"dead":1,"reason":"NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)"},"trouble":null,"tally":{"read":0,"skipped":0,"delivered":1,"failed":1,"filter_nanos":0}}},"at_mobiles":[]}');
INSERT INTO mqwarden_notices VALUES (6, '0000000000000001', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000001","key":{"cluster":"trade","group":"billing","kind":"consumption"},"event":"opened","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"group":{"summary":{"name":"sample name","verdict":"lagging","evidence":[{"within_limits":{"waiting":2}}],"breaches":[{"lag":{"seen":3,"max":4}}],"unchecked":["max_age"],"marginal":true,"topics":["orders"],"consumers":5,"lag":6,"partial":true,"age":{"secs":7,"nanos":500000000},"age_partial":true,"consume_rate":8.5,"produce_rate":9.5,"retry_backlog":10,"dead_letters":11,"lost":12,"waited":{"secs":13,"nanos":500000000},"abandoned":true},"thresholds":{"min_consumers":14,"max_lag":15,"max_age":{"secs":16,"nanos":500000000}}}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (7, '0000000000000002', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000002","key":{"cluster":"events","group":null,"kind":"outage"},"event":"worsened","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"cluster":{"error":"sample error"}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (8, '0000000000000003', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000003","key":{"cluster":"store","group":null,"kind":"outage"},"event":"resolved","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"store":{"error":"sample error","stuck":["sample stuck"]}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (9, '0000000000000004', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000004","key":{"cluster":"processes","group":"worker@host-1","kind":"restarts"},"event":"reminder","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"restarts":{"state":{"held":{"cause":{"silent":{"lasted":{"secs":2,"nanos":500000000}}},"hold":{"unreadable":"sample unreadable"}}},"alarm":"critical","restarts":3,"budget":4,"last_restart_at":"2027-01-01T00:00:05.25Z","evidence_file":"state/evidence.txt","failure":"sample failure"}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (10, '0000000000000005', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000005","key":{"cluster":"routes","group":"fruit","kind":"dead_letters"},"event":"withdrawn","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"flow":{"counts":{"waiting":2,"oldest":"2027-01-01T00:00:03.25Z","retrying":4,"behind":5,"delayed":6,"dead":7,"reason":"sample reason"},"trouble":"sample trouble","tally":{"read":8,"skipped":9,"delivered":10,"failed":11,"filter_nanos":12}}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (11, '0000000000000006', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000006","key":{"cluster":"jobs","group":"backup","kind":"run"},"event":"reported","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"run":{"run":{"id":"sample id","job":"backup","title":"订单同步","host":"host-1","started_at":"2027-01-01T00:00:02.25Z","seen_at":"2027-01-01T00:00:03.25Z","ended_at":"2027-01-01T00:00:04.25Z","duration":{"secs":5,"nanos":500000000},"outcome":"failed","exit":{"status":6},"figures":{"read":7,"written":8,"dirty":9,"bytes":10,"rows_per_second":11,"bytes_per_second":12,"waited_for_reader":{"secs":13,"nanos":500000000},"waited_for_writer":{"secs":14,"nanos":500000000}},"cause":"sample cause","output_file":"state/run.log","output":["sample output"],"pinged":true,"told":true},"concerns":[{"rows":{"usual":15}}]}},"at_mobiles":["13800000000"]}');
INSERT INTO mqwarden_notices VALUES (12, '0000000000000007', 'ops', '', 'pending', 1, 'status 503', 1798761605250, 1798761605250, '{"incident":"0000000000000007","key":{"cluster":"jobs","group":"backup","kind":"schedule"},"event":"repeated","opened_at":"2027-01-01T00:00:02.25Z","at":"2027-01-01T00:00:03.25Z","detail":{"schedule":{"not_started":{"due":"2027-01-01T00:00:02.25Z","unwatched":true}}},"at_mobiles":["13800000000"]}');
CREATE TABLE `mqwarden_processes` (
  `id` varchar(190) NOT NULL,
  `seen_at` bigint(20) NOT NULL,
  `paused` bigint(20) NOT NULL,
  `restart` longtext NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_processes VALUES ('worker@host-1', 1799362906760, 1, '["(admin_token)","2027-01-07T23:01:46.780244209Z"]', '{"name":"worker","host":"host-1","groups":["billing"],"pid":2,"started_at":"2027-01-01T00:00:03.25Z","status":{"state":{"held":{"cause":{"silent":{"lasted":{"secs":4,"nanos":500000000}}},"hold":{"unreadable":"sample unreadable"}}},"alarm":"critical","restarts":5,"budget":6,"last_restart_at":"2027-01-01T00:00:07.25Z","evidence_file":"state/evidence.txt","failure":"sample failure"},"every":{"secs":3600,"nanos":0},"notifies":false,"turn":["billing",{"secs":600,"nanos":0}],"stopped":false}');
CREATE TABLE `mqwarden_receipts` (
  `name` varchar(190) NOT NULL,
  `fingerprint` varchar(190) NOT NULL,
  `first_id` varchar(190) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  PRIMARY KEY (`name`),
  KEY `mqwarden_receipts_by_expires_at` (`expires_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_receipts VALUES ('0760f12de6849a34d6303ec0cc2e9e4e408790a01c898401091c7623e68acfe8', '4cf2f57a38ac838e5797fdb56432d5994dbc43acd8295c09076e13a70a39f099', '30372F533F9CF8F21D181F91EE40699E', 1799449310808);
INSERT INTO mqwarden_receipts VALUES ('255049e1793ac32f5f6a8397466bb3696cc9e5891f06b0906cb96433330b4bde', 'f806e765cc112e49ae540140f67a5dc2f3c63aef426fca4374c288c2836c0779', '468850788373AD6D7DE0BBEB0422F1B0', 1799449313407);
INSERT INTO mqwarden_receipts VALUES ('3a12f385e901455cfd7362474a7435587adb5e416a5cd37ac4a01e3a653e2c6b', '605bc974d4a6fc8671531d9c0519787c4e9dc5c2fa1264daba5d424f0cb5f4b4', '5D48F716385533960DABB79A80B1189F', 1799449310887);
INSERT INTO mqwarden_receipts VALUES ('438f98b3fa5e30de7b95fbc428a5e13957e3b99c32efe18c728114b7dbc5ab96', '77580a8c0cac2e2e95d9de0c6b62a993e5ed65dc829f326b32303765e9de0db4', '08AD68109C4DEC9ECE7AAE5921A4F92B', 1799449313363);
INSERT INTO mqwarden_receipts VALUES ('4e6523018f31abd9c39a5b6d092bd9e09359ac952cdcf74d32853be20a2bdd9c', '32ce7276f061baaceffc43a48c5f697554283965ac59ec0e816e3d35333cab5d', '2796F62343D640B99F8E2E8AC0F0916F', 1799449306937);
INSERT INTO mqwarden_receipts VALUES ('6e072b817c858ded486e8b097dc2d1cbea60498bed779376d5a01c8104238d0a', '16c3a009231f3317c35e4083a7d1ec0efa360a5f2c5f62d038c102be63f0118c', '028BA43F5F0652E3BF4B43E7EA4E0E24', 1799449306886);
INSERT INTO mqwarden_receipts VALUES ('d771d04949a43fd7cb6e92fc439cd4fa1d9be462f0d73704b4e32a5d58124475', '77551c2b5f9668ab5dd47f739874824ad00852a33386c50079e841c97c050d09', '2D4EED34E3BC32F0005CB802E8041154', 1799449306830);
CREATE TABLE `mqwarden_rules` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB AUTO_INCREMENT=2 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_rules VALUES (1, '{"name":"orders","groups":["订单-*"],"cluster":["trade"],"topic":["orders"],"min_consumers":2,"max_lag":5,"max_age":{"secs":300,"nanos":0},"max_new_dead_letters":null,"stall_after":null,"lag_tolerance":null,"fire_after":null,"resolve_after":null,"remind_every":null,"may_vanish":null,"ignore":null,"notify":["ops"],"email":[],"at_mobiles":[]}');
CREATE TABLE `mqwarden_runs` (
  `id` varchar(190) NOT NULL,
  `job` varchar(190) NOT NULL,
  `started_at` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_runs_by_job_started_at` (`job`,`started_at`),
  KEY `mqwarden_runs_by_started_at` (`started_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_runs VALUES ('f03fafdb3bd13637:20270107T230146561Z-f6683912', 'backup', 1799362906561, '{"id":"20270107T230146561Z-f6683912","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.561695031Z","seen_at":"2027-01-07T23:01:46.561777466Z","ended_at":"2027-01-07T23:01:46.561764191Z","duration":null,"outcome":"succeeded","exit":null,"figures":{"read":null,"written":7,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":null,"output_file":null,"output":[],"pinged":true,"told":false}');
INSERT INTO mqwarden_runs VALUES ('f03fafdb3bd13637:20270107T230146590Z-4b11bd75', 'backup', 1799362906590, '{"id":"20270107T230146590Z-4b11bd75","job":"backup","title":null,"host":null,"started_at":"2027-01-07T23:01:46.590475232Z","seen_at":"2027-01-07T23:01:46.673901117Z","ended_at":"2027-01-07T23:01:46.630910628Z","duration":{"secs":0,"nanos":40435396},"outcome":"failed","exit":null,"figures":{"read":null,"written":3,"dirty":null,"bytes":null,"rows_per_second":null,"bytes_per_second":null,"waited_for_reader":null,"waited_for_writer":null},"cause":"disk","output_file":null,"output":[],"pinged":true,"told":false}');
CREATE TABLE `mqwarden_sends` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `outbox` varchar(190) NOT NULL,
  `topic` longtext NOT NULL,
  `message_key` text DEFAULT NULL,
  `tag` text DEFAULT NULL,
  `content_type` text DEFAULT NULL,
  `headers` text DEFAULT NULL,
  `deliver_at` bigint(20) DEFAULT NULL,
  `created_at` bigint(20) NOT NULL,
  `message_id` varchar(190) NOT NULL,
  `payload` longblob NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_sends_by_outbox_id` (`outbox`,`id`)
) ENGINE=InnoDB AUTO_INCREMENT=8 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_sends VALUES (6, 'web', 'refunds', '订单 1', NULL, NULL, NULL, NULL, 1799362913363000, '08AD68109C4DEC9ECE7AAE5921A4F92B', 0x756E7265616420616E6420626C6F636B6564);
INSERT INTO mqwarden_sends VALUES (7, 'web', 'orders', 'unread', 'paid', 'text/plain', '{"产地":"大陆"}', NULL, 1799362913407000, '468850788373AD6D7DE0BBEB0422F1B0', 0x756E72656164);
CREATE TABLE `mqwarden_sessions` (
  `hash` varchar(190) NOT NULL,
  `kind` varchar(190) NOT NULL,
  `account` varchar(190) NOT NULL,
  `expires_at` bigint(20) NOT NULL,
  PRIMARY KEY (`hash`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_sessions VALUES ('ba25a589975209d086b92186857eb49e703fa4fa6976c194f4dc3900b4dd97ca', 'link', '(sign-in link)', 1799366506055);
INSERT INTO mqwarden_sessions VALUES ('d6440983c454c2e5999fdb66bbe9cf5f89a8f5847d6c9578ef14afd26eee122c', 'session', '用户', 1800572506518);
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
) ENGINE=InnoDB AUTO_INCREMENT=9 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_shelf VALUES (1, 'route:fruit', 2, 2438265085594420551, 1799362906964, 1799362906954, -5986709931941241996, -1817709641818812897, 1, 'it answered 400 Bad Request', '', '{"id":"dead","sequence":null,"topic":"fruit","key":"a","tag":"fruit","content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x64656164);
INSERT INTO mqwarden_shelf VALUES (2, 'route:fruit', 1, 2438265085594420551, 1799362906964, 1799362906960, 7101949552681291628, -1817709641818812897, 0, '', '', '{"id":"blocked","sequence":null,"topic":"fruit","key":"a","tag":"fruit","content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x626C6F636B6564);
INSERT INTO mqwarden_shelf VALUES (3, 'outbox:web', 3, 0, 1799362907219, 1799362906831, -7569486735114384025, 959226468775488281, 1, '', '', '{"id":"2D4EED34E3BC32F0005CB802E8041154","sequence":1,"topic":"orders","key":"sent","tag":null,"content_type":null,"headers":[["origin","east"]],"tombstone":false,"flaw":null,"undecided":false}', 0x73656E74);
INSERT INTO mqwarden_shelf VALUES (4, 'outbox:web', 2, 8327628713927086813, 1799362907219, 1799362906886, -8234888683809848263, 5891733339296953373, 1, 'NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)', '', '{"id":"028BA43F5F0652E3BF4B43E7EA4E0E24","sequence":2,"topic":"refunds","key":"订单 1","tag":"paid","content_type":"text/plain","headers":[["origin","east"]],"tombstone":false,"flaw":null,"undecided":false}', 0x64656164);
INSERT INTO mqwarden_shelf VALUES (5, 'outbox:web', 1, 8327628713927086813, 1799362907219, 1799362906938, -4545955295305584048, 5891733339296953373, 0, '', '', '{"id":"2796F62343D640B99F8E2E8AC0F0916F","sequence":3,"topic":"refunds","key":"订单 1","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x626C6F636B6564);
INSERT INTO mqwarden_shelf VALUES (6, 'route:fruit', 0, 5918688453088043851, 1799366510947, 1799362910938, 1424462095798752787, 6294355645245719615, 1, 'it answered 500 Internal Server Error', '', '{"id":"retrying","sequence":null,"topic":"fruit","key":"b","tag":"fruit","content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x7265747279696E67);
INSERT INTO mqwarden_shelf VALUES (7, 'outbox:web', 0, 0, 1825282910880, 1825282910880, -2347753064434945995, 0, 0, '', '', '{"id":"5D48F716385533960DABB79A80B1189F","sequence":5,"topic":"orders","key":null,"tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x64656C61796564);
INSERT INTO mqwarden_shelf VALUES (8, 'outbox:web', 0, 7666266565899320249, 1799366511088, 1799362910812, 435778560800379012, 1424462095798752787, 1, 'NOT_FOUND - no exchange \'refunds\' in vhost \'shop\' (404)', '', '{"id":"30372F533F9CF8F21D181F91EE40699E","sequence":4,"topic":"refunds","key":"retrying","tag":null,"content_type":null,"headers":[],"tombstone":false,"flaw":null,"undecided":false}', 0x7265747279696E67);
CREATE TABLE `mqwarden_silences` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `ends_at` bigint(20) NOT NULL,
  `body` longtext NOT NULL,
  PRIMARY KEY (`id`),
  KEY `mqwarden_silences_by_ends_at` (`ends_at`)
) ENGINE=InnoDB AUTO_INCREMENT=2 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_silences VALUES (1, 1825282906532, '{"cluster":"*","group":"静默*","until":"2027-11-03T23:01:46.532945579Z","comment":"migration","author":"(admin_token)"}');
CREATE TABLE `mqwarden_values` (
  `name` varchar(190) NOT NULL,
  `value` longtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO mqwarden_values VALUES ('failed:ops', '["2027-01-07T23:01:51.780774401Z","HTTP 503 {}"]');
INSERT INTO mqwarden_values VALUES ('jobs watched', '{"schedules":{"backup":["30 2 * * * UTC","2027-01-07T23:01:46.137927199Z"]},"alive_at":"2027-01-07T23:01:51.537701902Z","away":null}');
INSERT INTO mqwarden_values VALUES ('numbering:outbox:web', '{"format":1,"salt":2183084735212798972,"base":0,"high":5,"high_at":1799362911070,"cutoff":null}');
INSERT INTO mqwarden_values VALUES ('report:outbox:web', '{"tally":{"read":0,"skipped":0,"delivered":1,"failed":2,"filter_nanos":0},"layouts":{},"trouble":null}');
INSERT INTO mqwarden_values VALUES ('report:route:fruit', '{"tally":{"read":3,"skipped":0,"delivered":0,"failed":2,"filter_nanos":11953},"layouts":{},"trouble":null}');
INSERT INTO mqwarden_values VALUES ('rules', '"1799362906247217386"');
INSERT INTO mqwarden_values VALUES ('sign-in link', 'true');
INSERT INTO mqwarden_values VALUES ('tried at', '"2027-01-07T23:01:52.468417001Z"');
