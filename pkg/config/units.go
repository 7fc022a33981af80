package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

const (
	mib = 1 << 20
	gib = 1 << 30

	sizePrefixes = "kmgtp"
	unlimited    = "unlimited"

	// maxQuantity leaves room to add two sizes, as memory and swap are added.
	maxQuantity = 1 << 61
)

// ParseSize reads a size such as 256M, 256mb, 256MiB, 1.5G or 4096B, in powers
// of 1024. A bare number other than 0 is an error. "unlimited" gives
// [nsbox.Unlimited].
func ParseSize(text string) (int64, error) { return parseSize(text, 0) }

// parseSize multiplies a bare number by bareUnit, unless that is zero.
func parseSize(text string, bareUnit int64) (int64, error) {
	if isUnlimited(text) {
		return nsbox.Unlimited, nil
	}
	lower := strings.ToLower(strings.TrimSpace(text))
	digits := strings.TrimRight(lower, sizePrefixes+"ib")
	number, isNumber := parseNumber(digits)
	suffix := lower[len(digits):]
	unit, isUnit := sizeUnit(suffix, bareUnit)
	switch bytes := number * float64(unit); {
	case !isNumber || !isUnit:
		return 0, fmt.Errorf("%.80q is not a size; write one like 256M or 1.5G", text)
	case number == 0:
		return 0, nil
	case unit == 0:
		return 0, fmt.Errorf("the bare size %.40[1]s is ambiguous; add a unit, as in %.40[1]sM, %.40[1]sG or %.40[1]sB", digits)
	case suffix == "" && unit > 1 && bytes >= 1<<46:
		return 0, fmt.Errorf("a bare number here counts units of %s, so %.40s is too large; add a unit, as in %.40[2]sB", formatSize(unit), digits)
	case bytes > maxQuantity:
		return 0, fmt.Errorf("the size %.80q is too large", text)
	case bytes < 1:
		return 0, fmt.Errorf("the size %.80q is less than a byte", text)
	default:
		return int64(bytes), nil
	}
}

func sizeUnit(suffix string, bareUnit int64) (int64, bool) {
	switch suffix {
	case "":
		return bareUnit, true
	case "b":
		return 1, true
	}
	power, rest := strings.IndexByte(sizePrefixes, suffix[0])+1, suffix[1:]
	return 1 << (10 * power), power > 0 && (rest == "" || rest == "b" || rest == "i" || rest == "ib")
}

func formatSize(bytes int64) string {
	if bytes < 0 {
		return unlimited
	}
	unit := "B"
	for _, prefix := range strings.ToUpper(sizePrefixes) {
		if bytes == 0 || bytes%1024 != 0 {
			break
		}
		bytes, unit = bytes/1024, string(prefix)
	}
	return strconv.FormatInt(bytes, 10) + unit
}

func isUnlimited(text string) bool {
	text = strings.TrimSpace(text)
	return strings.EqualFold(text, unlimited) || text == "-1"
}

// parseNumber reads a decimal that is finite and not negative.
func parseNumber(text string) (float64, bool) {
	text = strings.TrimSpace(text)
	number, err := strconv.ParseFloat(text, 64)
	return number, err == nil && number >= 0 && strings.Trim(text, "0123456789.eE+-") == ""
}

// ParseDuration reads a time such as 500ms, 10s or 1h30m. A bare number is seconds.
func ParseDuration(text string) (time.Duration, error) {
	if isUnlimited(text) {
		return 0, nil
	}
	if seconds, ok := parseNumber(text); ok && seconds*float64(time.Second) <= maxQuantity {
		// Rounding up keeps a tiny bound from becoming zero, which is no bound.
		return time.Duration(math.Ceil(seconds*1e6)) * time.Microsecond, nil
	}
	d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%.80q is not a time; write one like 500ms, 10s or 1h30m", text)
	}
	return d, nil
}

func parseCores(text string) (float64, error) {
	if isUnlimited(text) {
		return 0, nil
	}
	if number, ok := parseNumber(text); ok && number <= 1<<16 {
		return number, nil
	}
	return 0, fmt.Errorf("%.80q is not a number of cores; write one like 2 or 0.5", text)
}

func parseCount(text string) (int, error) {
	if isUnlimited(text) {
		return nsbox.Unlimited, nil
	}
	if number, ok := parseNumber(text); ok && number == math.Trunc(number) && number <= math.MaxInt32 {
		return int(number), nil
	}
	return 0, fmt.Errorf("%.80q is not a whole number or %q", text, unlimited)
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%.80q is neither true nor false", text)
}
