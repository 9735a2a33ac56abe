//! Prints the false alarms and the detection times of `max_producer_idle`, for `cargo xtask bench idle`.

use mqwarden_probes::idle_producers::{BENCHMARK_SEEDS, format_table, measure_shapes};

fn main() {
    print!("{}", format_table(&measure_shapes(BENCHMARK_SEEDS)));
}
