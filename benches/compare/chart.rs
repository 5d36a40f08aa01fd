//! The bar chart of ratios.

use std::error::Error;

use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

pub struct Bar {
    pub label: String,
    pub ratio: f64,
}

const AHEAD: RGBColor = RGBColor(52, 120, 190);
const BEHIND: RGBColor = RGBColor(214, 110, 40);

pub fn draw(path: &str, bars: &[Bar]) -> Result<(), Box<dyn Error>> {
    let area = SVGBackend::new(path, (820, 110 + 28 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let rows = bars.len() as f64;
    let mut chart = ChartBuilder::on(&area)
        .caption("Our time over the peer's: shorter is faster", ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(240)
        .build_cartesian_2d(0.0..widest + 0.2, 0.0..rows)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .disable_y_axis()
        .label_style(("sans-serif", 15))
        .x_desc("the grey line is the peer")
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, rows)], BLACK.mix(0.3))])?;

    let text = |side| TextStyle::from(("sans-serif", 15)).pos(Pos::new(side, VPos::Center));
    for (index, Bar { label, ratio }) in bars.iter().enumerate() {
        let y = rows - index as f64 - 0.5;
        let colour = if *ratio <= 1.0 { AHEAD } else { BEHIND };
        chart.draw_series([Rectangle::new(
            [(0.0, y - 0.32), (*ratio, y + 0.32)],
            colour.filled(),
        )])?;
        let (left, top) = chart.backend_coord(&(0.0, y));
        area.draw_text(label, &text(HPos::Right), (left - 8, top))?;
        let (right, _) = chart.backend_coord(&(*ratio, y));
        area.draw_text(&format!("{ratio:.2}"), &text(HPos::Left), (right + 8, top))?;
    }
    Ok(area.present()?)
}
