package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExampleOnSharedMemory(t *testing.T) {
	t.Setenv("VERBLINE_SHARED_MEMORY", "1")
	assert.Contains(t, output(t, "auto", ""), "/grpc.health.v1.Health/Check over shared memory")
}
