package bench

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

func TestNilArgumentsAreNamed(t *testing.T) {
	var noContext context.Context
	ctx, plan, zero := t.Context(), Plan{Benchmark: "pingpong"}, new(conn.Transport)
	each, log := func(Row) error { return nil }, func(Visit) {}
	const address = "127.0.0.1:0"
	assert.ErrorContains(t, Run(noContext, address, plan, []*conn.Transport{zero}, each), "nil context")
	assert.ErrorContains(t, Run(ctx, address, plan, []*conn.Transport{zero}, nil), "nil each")
	assert.ErrorContains(t, Run(ctx, address, plan, []*conn.Transport{zero}, each), "nil or zero Transport")
	assert.ErrorContains(t, Run(ctx, address, plan, []*conn.Transport{nil}, each), "nil or zero Transport")

	l := testbed.NewSocketListener()
	assert.ErrorContains(t, Serve(noContext, zero, l, log), "nil context")
	assert.ErrorContains(t, Serve(ctx, zero, nil, log), "nil net.Listener")
	assert.ErrorContains(t, Serve(ctx, zero, l, nil), "nil log")
}
