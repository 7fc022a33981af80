//go:build linux

package main

import (
	"encoding/xml"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readings(values ...float64) func() (float64, error) {
	return func() (float64, error) {
		next := values[0]
		values = values[1:]
		return next, nil
	}
}

func TestCompareJudgesMediansWithoutTheWarmUp(t *testing.T) {
	var out strings.Builder
	b := &Bench{Context: t.Context(), out: &out}
	require.NoError(t, b.Compare(Comparison{Title: "a < b", Rounds: 3, Chart: true, Cases: []Case{
		{Name: "peer", Measure: readings(900, 4, 2, 3)},
		{Name: "fast", Measure: readings(900, 1.5, 1, 20), Target: Target{Baseline: "peer", AtMost: 0.5}},
		{Name: "slow", Measure: readings(900, 6, 6, 6), Target: Target{AtMost: 5}},
		{Name: "absent", Unavailable: "not installed"},
		{Name: "alone", Measure: readings(1, 1, 1, 1), Target: Target{Baseline: "absent", AtLeast: 1}},
	}}))
	assert.Equal(t, `### a < b

|  | Median of 3 | p99 | Ratio | Target |
| --- | --- | --- | --- | --- |
| peer | 3.00 ms | 4.00 ms |  |  |
| fast | 1.50 ms | 20.0 ms | 0.50x peer | at most 0.5x: met |
| slow | 6.00 ms | 6.00 ms |  | at most 5 ms: **missed** |
| absent | not run: not installed |  |  |  |
| alone | 1.00 ms | 1.00 ms |  | at least 1x: not measured |

`, out.String())
	assert.Equal(t, 2, b.missed)

	var chart struct {
		Text []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(drawChart(b.charted), &chart))
	assert.Equal(t, []string{"a < b", "peer", "3.00 ms"}, chart.Text[:3])
}

func TestAFailingCaseIsNeverTimed(t *testing.T) {
	b := &Bench{Context: t.Context()}
	err := b.Compare(Comparison{Cases: []Case{Bare("sh", "-c", "echo why >&2; exit 3")}})
	assert.ErrorContains(t, err, "exit status 3: why")

	_, err = PerSecond(2, 5, func() error { return errors.ErrUnsupported })()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}
