package gpu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// dump writes a kernel's source, its headers and its machine code to the folder that AITER_GO_DUMP_DIR names, if any.
func dump(src Source, key cacheKey, cubin []byte) error {
	dir := getenv("AITER_GO_DUMP_DIR")
	if dir == "" {
		return nil
	}
	write := func(name string, data []byte) error {
		path := filepath.Join(dir, name)
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, data, 0o666))
	}
	stem := fmt.Sprintf("%s-%x", src.Name, key[:4])
	err := errors.Join(write(stem+".cu", []byte(src.Text)), write(stem+".cubin", cubin))
	for name, text := range src.Headers {
		if err == nil {
			err = write(filepath.Join("include", name), []byte(text))
		}
	}
	if err != nil {
		return fmt.Errorf("cannot write to AITER_GO_DUMP_DIR: %w", err)
	}
	return nil
}
