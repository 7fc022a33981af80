package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPatchCannotHideLinesOnATerminal(t *testing.T) {
	var out strings.Builder
	require.NoError(t, copyVisibly(&out, strings.NewReader("+\tevil\r\x1b[2K\u202e文\n")))
	assert.Equal(t, "+\tevil"+`\r\x1b[2K\u202e`+"文\n", out.String())
}
