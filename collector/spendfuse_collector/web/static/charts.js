// Draws each <canvas data-chart> with Chart.js. The server has already worded every figure.

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function axisFormat(unit) {
  const currency = unit === "usd" ? { style: "currency", currency: "USD" } : {};
  const compact = new Intl.NumberFormat("en-US", {
    ...currency, notation: "compact", maximumSignificantDigits: 3,
  });
  const cents = new Intl.NumberFormat("en-US", { ...currency, maximumFractionDigits: 9 });
  return (value) => (Number.isInteger(value) ? compact : cents).format(value);
}

function dataset(series, _, all) {
  return {
    label: series.name,
    data: series.values.map((value) => value || null),
    // A rare, dear run must not vanish beside thousands of cheap ones.
    minBarLength: all.length === 1 ? 2 : undefined,
    backgroundColor: color(`series-${series.color}`),
    borderRadius: 2, maxBarThickness: 120, categoryPercentage: 0.9, barPercentage: 0.9,
  };
}

function tooltip(chart) {
  const shorten = (name) => (name.length > 36 ? `${name.slice(0, 35)}…` : name);
  return {
    backgroundColor: color("surface"),
    borderColor: color("line-strong"),
    titleColor: color("text"),
    bodyColor: color("text"),
    footerColor: color("text"),
    multiKeyBackground: "transparent",
    borderWidth: 1, cornerRadius: 8, padding: 10, bodySpacing: 5, boxWidth: 8, boxHeight: 8, boxPadding: 5,
    filter: (item) => item.raw,
    callbacks: {
      title: ([item]) => (item ? chart.titles[item.dataIndex] : ""),
      label: (item) => `${chart.series[item.datasetIndex].texts[item.dataIndex]}  ${shorten(item.dataset.label)}`,
      footer: (items) => (items.length > 1 ? `${chart.totals[items[0].dataIndex]} in all` : ""),
    },
  };
}

function draw(canvas) {
  const chart = JSON.parse(canvas.dataset.chart);
  const muted = color("muted");
  return new Chart(canvas, {
    type: "bar",
    data: { labels: chart.ticks, datasets: chart.series.map(dataset) },
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "index", intersect: false },
      plugins: { legend: { display: false }, tooltip: tooltip(chart) },
      scales: {
        x: {
          stacked: true,
          grid: { display: false },
          border: { color: color("line-strong") },
          ticks: { color: muted, maxRotation: 0, autoSkipPadding: 28 },
        },
        y: {
          stacked: true,
          beginAtZero: true,
          grid: { color: color("line"), drawTicks: false },
          border: { display: false },
          ticks: {
            color: muted, padding: 10, maxTicksLimit: 6, callback: axisFormat(chart.unit),
            precision: chart.unit === "usd" ? undefined : 0,
          },
        },
      },
    },
  });
}

Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
const canvases = [...document.querySelectorAll("canvas[data-chart]")];
let drawn = canvases.map(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  drawn.forEach((chart) => chart.destroy());
  drawn = canvases.map(draw);
});
