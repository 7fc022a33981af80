//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// A Figure is a single reading, such as a size.
type Figure struct {
	Name   string
	Value  float64
	Unit   string
	Target Target
}

// Figures prints readings that the suite took by itself.
func (b *Bench) Figures(title string, figures ...Figure) error {
	t := table{title: title}
	for _, figure := range figures {
		t.rows = append(t.rows, row{Figure: figure})
	}
	return b.print(t)
}

type table struct {
	title, unit string
	samples     int // zero for figures
	rows        []row
}

type row struct {
	Figure
	p99         float64
	unavailable string
}

func (b *Bench) print(t table) error {
	// The slow end of a rate is its low end, so only times get a p99.
	withP99 := timeUnits[t.unit] != 0
	header := []string{"", "Value"}
	if t.samples > 0 {
		header[1] = fmt.Sprintf("Median of %d", t.samples)
	}
	if withP99 {
		header = append(header, "p99")
	}
	lines := [][]string{append(header, "Ratio", "Target"), slices.Repeat([]string{"---"}, len(header)+2)}

	for _, r := range t.rows {
		cells := []string{r.Name, quantity(r.Value, r.Unit)}
		if withP99 {
			cells = append(cells, quantity(r.p99, r.Unit))
		}
		ratio, verdict, missed, err := t.judge(r)
		if err != nil {
			return err
		}
		if missed {
			b.missed++
		}
		if r.unavailable != "" {
			clear(cells[1:])
			cells[1] = "not run: " + r.unavailable
		}
		lines = append(lines, append(cells, ratio, verdict))
	}

	text := "### " + t.title + "\n\n"
	for _, cells := range lines {
		for _, cell := range cells {
			text += "| " + strings.ReplaceAll(cell, "|", `\|`) + " "
		}
		text += "|\n"
	}
	_, err := fmt.Fprintln(b.out, text)
	return err
}

// judge holds a row to its target. A target that could not be measured is missed.
func (t table) judge(r row) (ratio, verdict string, missed bool, err error) {
	target, value, unit := r.Target, r.Value, " "+r.Unit
	measured := r.unavailable == ""
	if target.Baseline != "" {
		i := slices.IndexFunc(t.rows, func(other row) bool { return other.Name == target.Baseline })
		if i < 0 {
			return "", "", false, fmt.Errorf("%s: %s: no row %q to compare with", t.title, r.Name, target.Baseline)
		}
		value, unit = value/t.rows[i].Value, "x"
		if measured = measured && t.rows[i].unavailable == ""; measured {
			ratio = fmt.Sprintf("%.2fx %s", value, target.Baseline)
		}
	}
	switch {
	case target.AtMost != 0:
		verdict, missed = fmt.Sprintf("at most %g%s", target.AtMost, unit), value > target.AtMost
	case target.AtLeast != 0:
		verdict, missed = fmt.Sprintf("at least %g%s", target.AtLeast, unit), value < target.AtLeast
	default:
		return ratio, "", false, nil
	}
	switch {
	case !measured:
		return ratio, verdict + ": not measured", true, nil
	case missed:
		return ratio, verdict + ": **missed**", true, nil
	}
	return ratio, verdict + ": met", false, nil
}

// quantity gives three significant digits, and never an exponent.
func quantity(value float64, unit string) string {
	decimals := 0
	if value > 0 {
		decimals = max(2-int(math.Floor(math.Log10(value))), 0)
	}
	return fmt.Sprintf("%.*f %s", decimals, value, unit)
}
