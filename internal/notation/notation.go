// Package notation spells sizes and signals alike for the CLI and the servers.
package notation

import (
	"strconv"
	"strings"
)

// Size rounds a number of bytes for a person to read, as in 1.5G.
func Size(bytes int64) string {
	const units = "BKMGTPE"
	size, unit := float64(bytes), 0
	for ; size >= 1024; size /= 1024 {
		unit++
	}
	return strings.TrimSuffix(strconv.FormatFloat(size, 'f', 1, 64), ".0") + units[unit:unit+1]
}
