//! Figures over rounds: the median, with the lowest and the highest.

use std::fmt;

pub fn rounds() -> usize {
    number_in("ROUNDS", 5) as usize
}

pub fn number_in(variable: &str, by_default: u32) -> u32 {
    std::env::var(variable)
        .map_or(by_default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

/// One figure for each round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    /// Combines figures of the same round, so that a slow spell of the machine affects both.
    pub fn with(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(&a, &b)| combine(a, b)).collect())
    }

    pub fn over(&self, other: &Self) -> Self {
        self.with(other, |a, b| a / b)
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        let [low, median, high] = [0.0, 0.5, 1.0].map(|share| self.quantile(share));
        write!(f, "{median:.digits$} ({low:.digits$} to {high:.digits$})")
    }
}

/// Measures each of `N` things in every round, starting with a different one each time.
pub async fn alternate<const N: usize>(mut measure: impl AsyncFnMut(usize) -> f64) -> [Series; N] {
    let mut series = [(); N].map(|()| Series::default());
    for round in 0..rounds() {
        for which in (0..N).map(|turn| (turn + round) % N) {
            series[which].0.push(measure(which).await);
        }
    }
    series
}

#[derive(Default)]
pub struct Report {
    /// A label, and the ratios of the router and of the relay to PgBouncer.
    pub plotted: Vec<(String, [Series; 2])>,
}

impl Report {
    pub fn compare(&mut self, label: &str, unit: &str, [router, pgbouncer, relay]: [Series; 3]) {
        let ratios = [router.over(&pgbouncer), relay.over(&pgbouncer)];
        println!("{label}: router {router:.1}, PgBouncer {pgbouncer:.1}, relay {relay:.1} {unit}");
        println!("    to PgBouncer: router {}, relay {}", ratios[0], ratios[1]);
        self.plotted.push((label.to_owned(), ratios));
    }
}
