//go:build linux

package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// drawChart returns an SVG with one group of bars for each table.
func drawChart(tables []table) []byte {
	const width, margin, labelWidth, barSpace, rowHeight = 820, 16, 250, 460, 22
	var body []byte
	y := 0
	for _, t := range tables {
		rows := slices.DeleteFunc(slices.Clone(t.rows), func(r row) bool { return r.unavailable != "" })
		longest := 0.0
		for _, r := range rows {
			longest = max(longest, r.Value)
		}
		y += rowHeight + margin/2
		body = fmt.Appendf(body, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", margin, y, html.EscapeString(t.title))
		for _, r := range rows {
			y += rowHeight
			colour, length := "#9aa4af", r.Value/longest*barSpace
			if strings.HasPrefix(r.Name, "nsbox") {
				colour = "#1f6feb"
			}
			body = fmt.Appendf(body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-8, y, html.EscapeString(r.Name))
			body = fmt.Appendf(body, `<rect x="%d" y="%d" width="%.1f" height="16" fill="%s"/>`, labelWidth, y-13, length, colour)
			body = fmt.Appendf(body, `<text x="%.1f" y="%d">%s</text>`+"\n", labelWidth+length+6, y, html.EscapeString(quantity(r.Value, r.Unit)))
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328" role="img">
<title>Medians for nsbox and its peers</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, width, y+margin, body)
}
