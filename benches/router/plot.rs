//! Draws the ratios to PgBouncer as an SVG bar chart.

use crate::report::Series;

const LEFT: f64 = 250.0;
const TOP: f64 = 56.0;
const ROW: f64 = 40.0;
/// The width of a ratio of 1.
const UNIT: f64 = 280.0;
const WIDEST_RATIO: f64 = 1.6;
const BARS: [(&str, &str); 2] = [("shardwire", "#1f6feb"), ("bare byte relay", "#b1bac4")];

pub fn draw(rows: &[(String, [Series; 2])]) -> String {
    let x = |ratio: f64| LEFT + UNIT * ratio.clamp(0.0, WIDEST_RATIO);
    let bottom = TOP + ROW * rows.len() as f64;
    let mut parts = vec![
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        r#"<text x="12" y="22" font-weight="bold">Cost beside PgBouncer: median and range over rounds; shorter is better</text>"#.to_owned(),
    ];
    for (at, (name, colour)) in BARS.iter().enumerate() {
        let left = LEFT + 110.0 * at as f64;
        parts.push(format!(r#"<rect x="{left}" y="34" width="10" height="10" fill="{colour}"/>"#));
        parts.push(format!(r#"<text x="{}" y="44">{name}</text>"#, left + 15.0));
    }
    for (row, (label, ratios)) in rows.iter().enumerate() {
        let top = TOP + ROW * row as f64;
        parts.push(format!(r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#, LEFT - 10.0, top + 19.0));
        for (at, (ratio, (_, colour))) in ratios.iter().zip(BARS).enumerate() {
            let (y, median) = (top + 15.0 * at as f64, ratio.quantile(0.5));
            let (low, high) = (x(ratio.quantile(0.0)), x(ratio.quantile(1.0)));
            parts.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{:.0}" height="13" fill="{colour}"/>"#,
                x(median) - LEFT
            ));
            parts.push(format!(r#"<path d="M{low:.0} {}H{high:.0}" stroke="black"/>"#, y + 6.5));
            parts.push(format!(r#"<text x="{}" y="{}">{median:.2}</text>"#, x(WIDEST_RATIO) + 8.0, y + 11.0));
        }
    }
    parts.push(format!(r#"<path d="M{} {}V{bottom}" stroke="black" stroke-dasharray="4"/>"#, x(1.0), TOP - 4.0));
    parts.push(format!(r#"<text x="{}" y="{}" text-anchor="middle">PgBouncer = 1</text>"#, x(1.0), bottom + 14.0));
    let size = format!(r#"width="750" height="{}""#, bottom + 26.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" font-size=\"13\">\n{}\n</svg>\n",
        parts.join("\n")
    )
}
