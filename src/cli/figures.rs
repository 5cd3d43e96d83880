//! How reports print shares and skew, so that `status` and `advise` mean the same by them.

const BAR_WIDTH: usize = 20;

/// `part` as a fraction of `whole`; 0 of nothing.
pub fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// The largest amount over the mean: 1 when all are equal. `None` when there is nothing.
pub fn skew(amounts: &[u64]) -> Option<f64> {
    let (largest, total) = (amounts.iter().max()?, amounts.iter().map(|&amount| amount as f64).sum::<f64>());
    (total > 0.0).then(|| *largest as f64 * amounts.len() as f64 / total)
}

/// A bar and a percentage.
pub fn bar(share: f64) -> String {
    let filled = "█".repeat(((share * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH));
    format!("{filled:░<BAR_WIDTH$} {:5.1}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skew_is_the_largest_over_the_mean() {
        assert_eq!(
            [skew(&[5, 5]), skew(&[30, 10, 0, 0]), skew(&[0, 0]), skew(&[])],
            [Some(1.0), Some(3.0), None, None]
        );
    }
}
