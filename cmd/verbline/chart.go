package main

import (
	"fmt"
	"html"
	"io"
	"math"
	"strconv"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/internal/size"
)

// These are the chart's size and the edges of its plot, in pixels.
const (
	chartWidth, chartHeight = 760, 440
	plotLeft, plotRight     = 80, 730
	plotTop, plotBottom     = 70, 385
)

// The colours stay distinct for colour-blind readers, and the dashes in print.
var strokes = []struct{ colour, dashes string }{{"#0072b2", "none"}, {"#d55e00", "7 4"}, {"#009e73", "2 3"}}

// A scale is a logarithmic axis.
type scale struct{ least, most, from, to float64 }

func (s scale) at(v float64) float64 {
	if s.least == s.most {
		return (s.from + s.to) / 2
	}
	return s.from + (s.to-s.from)*math.Log(v/s.least)/math.Log(s.most/s.least)
}

// drawChart writes curves over the same sizes as an SVG, with both axes logarithmic.
func drawChart(w io.Writer, b bench.Benchmark, curves []curve) {
	sizes := curves[0]
	least, most := math.Inf(1), 0.0
	for _, c := range curves {
		for _, row := range c {
			least, most = min(least, mean(row)), max(most, mean(row))
		}
	}
	low, high := int(math.Floor(math.Log10(least))), int(math.Floor(math.Log10(most)))+1
	x := scale{float64(sizes[0].Size), float64(sizes[len(sizes)-1].Size), plotLeft, plotRight}
	y := scale{math.Pow10(low), math.Pow10(high), plotBottom, plotTop}

	label := func(x, y float64, anchor, s string) {
		fmt.Fprintf(w, `<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>`+"\n", x, y, anchor, html.EscapeString(s))
	}
	title := fmt.Sprintf("verbline %s: %s", b.Name, b.Summary)
	if row := sizes[0]; row.Device != "" {
		title += fmt.Sprintf(" (%s, %s)", row.Device, row.Protocol)
	}
	fmt.Fprintf(w, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13">
<title>%s</title>
<rect width="100%%" height="100%%" fill="white"/>
<text transform="translate(18 %d) rotate(-90)" text-anchor="middle">%s</text>
`, chartWidth, chartHeight, html.EscapeString(title), (plotTop+plotBottom)/2, quantity(b))
	label(plotLeft, 24, "start", title)
	label((plotLeft+plotRight)/2, chartHeight-12, "middle", "Message size")

	for power := low; power <= high; power++ {
		at := y.at(math.Pow10(power))
		fmt.Fprintf(w, `<path d="M%d %.1fH%d" stroke="#ddd"/>`+"\n", plotLeft, at, plotRight)
		label(plotLeft-8, at+4, "end", strconv.FormatFloat(math.Pow10(power), 'f', -1, 64))
	}
	for i := 0; i < len(sizes); i += len(sizes)/12 + 1 {
		at := x.at(float64(sizes[i].Size))
		fmt.Fprintf(w, `<path d="M%.1f %dV%d" stroke="#ddd"/>`+"\n", at, plotTop, plotBottom)
		label(at, plotBottom+18, "middle", size.Format(int64(sizes[i].Size)))
	}

	for i, c := range curves {
		stroke, key := strokes[i%len(strokes)], plotLeft+150*i
		var points, dots string
		for _, row := range c {
			px, py := x.at(float64(row.Size)), y.at(mean(row))
			points += fmt.Sprintf("%.1f,%.1f ", px, py)
			dots += fmt.Sprintf(`<circle cx="%.1f" cy="%.1f" r="2.5"/>`, px, py)
		}
		fmt.Fprintf(w, `<g fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"><path d="M%d 48h30"/><polyline points="%s"/></g>
<g fill="%[1]s">%[5]s</g>
`, stroke.colour, stroke.dashes, key, points, dots)
		label(float64(key+36), 52, "start", c.name())
	}
	fmt.Fprintln(w, "</svg>")
}
