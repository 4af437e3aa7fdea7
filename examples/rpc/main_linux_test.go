package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExampleOnSharedMemory(t *testing.T) {
	t.Setenv("VERBLINE_SHARED_MEMORY", "1")
	assert.Regexp(t, "^"+calls+"over shared memory\n$", output(t, "auto", ""))
}
