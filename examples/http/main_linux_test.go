package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExampleOnSharedMemory(t *testing.T) {
	t.Setenv("VERBLINE_SHARED_MEMORY", "1")
	assert.Equal(t, "HTTP/1.1 over shared memory\n", output(t, "auto", ""))
}
