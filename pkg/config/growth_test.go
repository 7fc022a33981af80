package config_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/config"
)

// A shape is a config with a list of any length.
type shape struct {
	open, item, last string
	most             int
}

// A YAML mapping is absent: the library copies it for each key, so it may have only 1,000.
var shapes = map[string]shape{
	"JSON variables": {`{"envs": {`, `"K%d": "v",`, `"K": "v"}}`, 9000},
	"JSON volumes":   {`{"volumes": [`, `{"source": "/%d"},`, `{"source": "/"}]}`, 190},
	"JSON rules":     {`{"network": {"allowList": [`, `"h%d.example.org",`, `":443"]}}`, 9000},
	"JSON flags":     {`{"extraOptions": [`, `"--allow=h%d.org",`, `"--no-log"]}`, 9000},
	"volume flags":   {`{"extraOptions": [`, `"--ro=/%d",`, `"--no-log"]}`, 190},
	"secret flags":   {`{"extraOptions": [`, `"--secret=K%d",`, `"--no-log"]}`, 190},
	"YAML volumes":   {"volumes:\n", "- source: /%d\n", "", 190},
	"YAML arguments": {"startArgs: [", "a%d, ", "z]", 9000},
}

func (s shape) text(items int) []byte {
	var list strings.Builder
	for i := range items {
		fmt.Fprintf(&list, s.item, i)
	}
	return []byte(s.open + list.String() + s.last)
}

func TestDecodingTakesMemoryInProportion(t *testing.T) {
	allocated := func(text []byte) uint64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := config.Decode(text, "/")
		runtime.ReadMemStats(&after)
		require.NoError(t, err)
		return after.TotalAlloc - before.TotalAlloc
	}
	for name, s := range shapes {
		assert.Less(t, allocated(s.text(s.most)), 20*allocated(s.text(s.most/10)), name)
	}
}

func TestLongListsAreRefused(t *testing.T) {
	for name, s := range shapes {
		_, err := config.Decode(s.text(2*s.most), "/")
		assert.ErrorContains(t, err, "more than", name)
	}
}
