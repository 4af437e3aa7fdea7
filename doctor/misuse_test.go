package doctor

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
)

func TestNilContextIsAFinding(t *testing.T) {
	var noContext context.Context
	report := Run(noContext, conn.Config{}, "127.0.0.1:0")
	assert.False(t, report.OK)
	assert.Contains(t, report.String(), "nil context")
}
