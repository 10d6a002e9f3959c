//! A sweep as an SVG plot, with capacity on a logarithmic axis.

use indicatif::{HumanBytes, HumanCount};

use super::Sweep;

const LEFT: f64 = 70.0;
const RIGHT: f64 = 660.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 380.0;
/// The room that a capacity's label needs.
const LABEL_WIDTH: f64 = 62.0;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 5] = ["#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00"];
const GRID: &str = r##"stroke="#ddd""##;
const DASHED: &str = r##"stroke="#555" stroke-dasharray="6 4""##;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

fn line(points: &[(f64, f64)], style: &str) -> String {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!(r#"<polyline points="{}" fill="none" {style}/>"#, points.join(" "))
}

pub(super) fn svg(sweep: &Sweep) -> String {
    let logs: Vec<_> = sweep.capacities.iter().map(|each| (each.chunks as f64).ln()).collect();
    let xs: Vec<_> = match logs[..] {
        [first, .., last] => {
            logs.iter().map(|log| LEFT + (RIGHT - LEFT) * (log - first) / (last - first)).collect()
        }
        _ => vec![(LEFT + RIGHT) / 2.0],
    };
    let ceiling = 100.0 * sweep.unlimited.hit_rate;
    let step = [1, 2, 5, 10].into_iter().find(|step| ceiling < f64::from(step * 8)).unwrap_or(20);
    let steps = (ceiling / f64::from(step)) as u32 + 1;
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / f64::from(steps * step);

    let title = format!("Prompt tokens served, in {} requests", HumanCount(sweep.requests as u64));
    let axis = format!("Capacity in chunks of {} tokens", sweep.chunk_tokens);
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 450" width="800" height="450" font-family="DejaVu Sans, sans-serif" font-size="12">"#.to_owned(),
        r#"<rect width="800" height="450" fill="white"/>"#.to_owned(),
        format!(r#"<g font-size="16">{}</g>"#, text(LEFT, TOP - 20.0, "start", &title)),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 58.0, "middle", &axis),
    ];
    for percent in (0..=steps).map(|count| f64::from(count * step)) {
        parts.push(line(&[(LEFT, y(percent)), (RIGHT, y(percent))], GRID));
        parts.push(text(LEFT - 8.0, y(percent) + 4.0, "end", &format!("{percent}%")));
    }
    let mut labelled = f64::NEG_INFINITY;
    for (&x, capacity) in xs.iter().zip(&sweep.capacities) {
        if x - labelled >= LABEL_WIDTH {
            labelled = x;
            parts.push(line(&[(x, TOP), (x, BOTTOM)], GRID));
            parts.push(text(x, BOTTOM + 20.0, "middle", &HumanCount(capacity.chunks).to_string()));
            parts.extend(capacity.cpu_bytes_to_use.map(|bytes| {
                let label = text(x, BOTTOM + 35.0, "middle", &HumanBytes(bytes).to_string());
                format!(r##"<g font-size="10" fill="#555">{label}</g>"##)
            }));
        }
    }

    let legend = |place: usize, name: &str, style: &str| {
        let y = TOP + 10.0 + 22.0 * place as f64;
        [
            line(&[(RIGHT + 20.0, y), (RIGHT + 46.0, y)], style),
            text(RIGHT + 54.0, y + 4.0, "start", name),
        ]
    };
    parts.push(line(&[(LEFT, y(ceiling)), (RIGHT, y(ceiling))], DASHED));
    parts.extend(legend(0, "no limit", DASHED));
    let names = sweep.capacities.iter().take(1).flat_map(|first| first.policies.keys());
    for (place, name) in names.enumerate() {
        let colour = COLOURS[place % COLOURS.len()];
        let style = format!(r#"stroke="{colour}" stroke-width="2""#);
        let rates = sweep.capacities.iter().map(|each| y(100.0 * each.policies[name].hit_rate));
        let points: Vec<_> = xs.iter().copied().zip(rates).collect();
        parts.push(line(&points, &style));
        let dot = |(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#);
        parts.extend(points.into_iter().map(dot));
        parts.extend(legend(place + 1, name, &style));
    }
    parts.join("\n") + "\n</svg>\n"
}
