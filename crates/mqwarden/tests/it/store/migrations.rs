//! Migrations that alter tables and rewrite rows, applied by the store's own runner to each database.

use std::{cell::Cell, path::Path, process::Command};

use mqwarden_lab::databases::Database;
use mqwarden_store::{
    Error, Location, Store,
    migrations::{ColumnType, MIGRATIONS, Migration, RowRewrite, SchemaChange, Value},
};
use tempfile::TempDir;

use crate::support::{assert_contains_all, get_lab, make_unique_name, run_command};

/// More than one page of a rewrite.
const ROW_COUNT: usize = 250;

thread_local! {
    /// The number of rows after which `append_suffix` panics.
    static ROWS_UNTIL_CRASH: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Not idempotent, so that a repeated rewrite is visible.
fn append_suffix(value: Value) -> Option<Value> {
    assert!(ROWS_UNTIL_CRASH.replace(ROWS_UNTIL_CRASH.get().saturating_sub(1)) > 0, "injected crash");
    let Value::String(Some(text)) = value else { return None };
    Some(format!("{text}+").into())
}

fn get_length(value: Value) -> Option<Value> {
    let Value::String(Some(text)) = value else { return None };
    Some((text.len() as i64).into())
}

const ALTER_AND_REWRITE: Migration = Migration {
    changes: &[
        SchemaChange::AddColumn { table: "mqwarden_receipts", column: "id_length", column_type: ColumnType::Integer },
        SchemaChange::AddColumn { table: "mqwarden_receipts", column: "remark", column_type: ColumnType::Text },
        SchemaChange::AddColumn { table: "mqwarden_rules", column: "compiled", column_type: ColumnType::Bytes },
        SchemaChange::AddIndex { table: "mqwarden_receipts", columns: &["id_length"] },
        SchemaChange::DropColumn { table: "mqwarden_shelf", column: "origin" },
    ],
    rewrites: &[
        RowRewrite {
            table: "mqwarden_receipts",
            source_column: "first_id",
            target_column: "id_length",
            convert: get_length,
        },
        RowRewrite {
            table: "mqwarden_receipts",
            source_column: "fingerprint",
            target_column: "fingerprint",
            convert: append_suffix,
        },
    ],
};

fn get_future_migrations() -> Vec<Migration> {
    [MIGRATIONS, &[ALTER_AND_REWRITE]].concat()
}

/// Runs `future` in a new runtime, so that its connections close when it ends or panics.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Runs `migration` until `append_suffix` panics in its second page.
fn interrupt_migration<T>(migration: impl Future<Output = T>) {
    ROWS_UNTIL_CRASH.set(ROW_COUNT - 10);
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| block_on(migration))).is_err());
    assert_eq!(ROWS_UNTIL_CRASH.replace(usize::MAX), 0);
}

/// An empty database on `server`, or else an SQLite file.
struct DatabaseFixture {
    server: Option<Database>,
    name: String,
    directory: TempDir,
    location: Location,
}

impl DatabaseFixture {
    fn new(server: Option<Database>) -> Self {
        let name = make_unique_name("migration");
        let directory = mqwarden_lab::create_temp_directory("migration").unwrap();
        let location = match server {
            Some(server) => Location::parse(&server.create(&name).unwrap(), Path::new("")).unwrap(),
            None => Location::Sqlite(directory.path().join(&name)),
        };
        Self { server, name, directory, location }
    }

    fn try_sql(&self, sql: &str) -> Option<String> {
        if let Some(server) = self.server {
            return server.run_sql(Some(&self.name), sql).ok();
        }
        let sqlite = mqwarden_lab::install::install_program("sqlite3", &["sqlite3"]).unwrap();
        let output = run_command(Command::new(sqlite).arg(self.directory.path().join(&self.name)).arg(sql));
        (output.status == 0).then(|| output.stdout.trim().to_owned())
    }

    #[track_caller]
    fn run_sql(&self, sql: &str) -> String {
        self.try_sql(sql).expect(sql)
    }

    fn insert_receipts(&self) {
        let rows = Vec::from_iter((0..ROW_COUNT).map(|index| format!("('key{index}', 'old', 'abcd', 0)")));
        self.run_sql(&format!("INSERT INTO mqwarden_receipts VALUES {}", rows.join(",")));
    }

    #[track_caller]
    fn assert_receipts_match(&self, condition: &str) {
        assert_eq!(
            self.run_sql(&format!("SELECT COUNT(*) FROM mqwarden_receipts WHERE {condition}")),
            ROW_COUNT.to_string()
        );
    }

    #[track_caller]
    fn assert_migrated_once(&self) {
        self.assert_receipts_match("fingerprint = 'old+' AND id_length = 4 AND remark = ''");
        assert_eq!(self.try_sql("SELECT origin FROM mqwarden_shelf"), None);
        let indexes = self.run_sql(match self.server {
            Some(Database::Postgres(_)) => "SELECT indexname FROM pg_indexes",
            Some(Database::MySql(_)) => "SHOW INDEX FROM mqwarden_receipts",
            None => "SELECT name FROM sqlite_master",
        });
        assert_contains_all(&indexes, &["mqwarden_receipts_by_id_length"]);
    }
}

fn check_store_migrations(server: Option<Database>) {
    let fixture = DatabaseFixture::new(server);
    let location = &fixture.location;
    let migrations = get_future_migrations();
    block_on(async { Store::open_with_migrations(location, &MIGRATIONS[..1]).await.unwrap().close().await });
    // The format table of release 0.1.0.
    fixture.run_sql(
        "DROP TABLE mqwarden_format; CREATE TABLE mqwarden_format (version bigint NOT NULL); \
         INSERT INTO mqwarden_format VALUES (1)",
    );
    fixture.insert_receipts();
    fixture.run_sql("INSERT INTO mqwarden_rules (body) VALUES ('{}')");

    let backup = DatabaseFixture::new(None);
    block_on(Store::copy_store(location, &backup.location)).unwrap();
    assert_eq!(backup.run_sql("SELECT MAX(version) FROM mqwarden_format"), "1");
    backup.assert_receipts_match("fingerprint = 'old'");

    interrupt_migration(Store::open_with_migrations(location, &migrations));
    fixture.assert_receipts_match("fingerprint = 'old'");
    for _ in 0..2 {
        block_on(async { Store::open_with_migrations(location, &migrations).await.unwrap().close().await });
        fixture.assert_migrated_once();
    }
    assert_eq!(fixture.run_sql("SELECT COUNT(*) FROM mqwarden_format"), migrations.len().to_string());
    assert_eq!(fixture.try_sql("INSERT INTO mqwarden_format VALUES (1)"), None, "version must be the primary key");
    assert!(matches!(block_on(Store::open(location)), Err(Error::NewerFormat { .. })));

    let copy = DatabaseFixture::new(server);
    block_on(Store::copy_with_migrations(location, &copy.location, &migrations)).unwrap();
    copy.assert_migrated_once();
}

fn check_outbox_migrations(server: Database) {
    let fixture = DatabaseFixture::new(Some(server));
    let migrations = get_future_migrations();
    let migrate =
        async |migrations| Store::connect_external(&fixture.location).await?.migrate_outbox_tables(migrations).await;
    let check = |migrations| {
        block_on(async { Store::connect_external(&fixture.location).await?.check_outbox_database(migrations).await })
    };
    block_on(migrate(&MIGRATIONS[..1])).unwrap();
    fixture.insert_receipts();
    check(MIGRATIONS).unwrap();

    interrupt_migration(migrate(&migrations[..]));
    assert_contains_all(&check(&migrations[..]).unwrap_err().to_string(), &["format 1", "outbox init"]);
    for _ in 0..2 {
        block_on(migrate(&migrations[..])).unwrap();
        fixture.assert_migrated_once();
    }
    check(&migrations[..]).unwrap();
    assert!(matches!(check(MIGRATIONS), Err(Error::NewerFormat { .. })));
    assert_eq!(fixture.try_sql("SELECT 1 FROM mqwarden_rules"), None);

    // A store that is created in the same database shares these tables.
    block_on(async { Store::open_with_migrations(&fixture.location, &migrations).await.unwrap().close().await });
    fixture.assert_migrated_once();
}

#[test]
fn interrupted_migration_resumes_on_sqlite() {
    check_store_migrations(None);
}

#[test]
fn interrupted_migration_resumes_on_postgres() {
    check_store_migrations(Some(get_lab().postgres));
    check_outbox_migrations(get_lab().postgres);
}

#[test]
fn interrupted_migration_resumes_on_mysql() {
    check_store_migrations(Some(get_lab().mysql));
    check_outbox_migrations(get_lab().mysql);
}
