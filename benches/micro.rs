//! Times the lexer, the plan cache, hashing and merging, with no server.

use criterion::{Criterion, criterion_group, criterion_main};

fn pieces(criterion: &mut Criterion) {
    for (name, mut work) in shardwire::benchmarks::all() {
        criterion.bench_function(name, |bencher| bencher.iter(&mut work));
    }
}

criterion_group!(benches, pieces);
criterion_main!(benches);
