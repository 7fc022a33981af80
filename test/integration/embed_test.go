//go:build linux

package integration

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/integration/internal/bystander"
)

func TestInitRunsNoneOfTheEmbeddersInitialisers(t *testing.T) {
	assert.True(t, bystander.Initialised)
	assert.NoError(t, nsbox.Command(t.Context(), nsbox.Config{}, "true").Run())
}
