/* Connects NVIDIA's libnccl to the emulated runtime, when this library is loaded.
 *
 * libnccl contains its own copy of the CUDA runtime, so the dynamic linker has no say in those
 * calls. But the file keeps its symbol table. This looks up each cuda* function there, and writes a
 * jump over its first bytes, in this process's memory only. NCCL's own functions stay as they are.
 *
 * Its calls of sched_yield become short sleeps: see idle.c. */
#include <ctype.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime.h"

#define PAGE_BYTES 4096

_Noreturn void not_emulated(const char *what)
{
    dprintf(STDERR_FILENO, "stand-in GPU: NCCL needs %s, which is not emulated\n", what);
    abort();
}

_Noreturn void unexpected(const char *condition, const char *file, int line)
{
    dprintf(STDERR_FILENO, "stand-in GPU: %s:%d expected %s\n", file, line, condition);
    abort();
}

static struct kernel {
    const void *function;
    const char *name;
} *kernels;
static size_t kernel_count;

const char *kernel_name(const void *function)
{
    for (size_t i = 0; i < kernel_count; i++)
        if (kernels[i].function == function)
            return kernels[i].name;
    return "a kernel without a name";
}

/* x86-64 machine code. */
struct __attribute__((packed)) load {
    uint8_t opcode[2];
    const void *value;
};
struct __attribute__((packed)) jump {
    struct load target;
    uint8_t opcode[2];
};

static struct load load_first_argument(const void *value)
{
    return (struct load){{0x48, 0xbf}, value}; /* movabs value, %rdi */
}

static struct jump jump_to(const void *target)
{
    return (struct jump){{{0x48, 0xb8}, target}, {0xff, 0xe0}}; /* movabs target, %rax; jmp *%rax */
}

/* A function that the emulation lacks becomes not_emulated(its name). */
static void redirect(char *function, size_t bytes, const char *name, const void *replacement)
{
    EXPECT(bytes >= sizeof(struct load) + sizeof(struct jump));
    if (!replacement) {
        *(struct load *)function = load_first_argument(name);
        function += sizeof(struct load);
    }
    *(struct jump *)function = jump_to(replacement ? replacement : (void *)not_emulated);
}

static const char *map_file(const char *path)
{
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    EXPECT(file >= 0 && !fstat(file, &status));
    const char *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    EXPECT(bytes != MAP_FAILED);
    close(file);
    return bytes;
}

static void protect_code(const Elf64_Ehdr *file, char *base, int protection)
{
    const Elf64_Phdr *segments = (const void *)((const char *)file + file->e_phoff);
    for (const Elf64_Phdr *segment = segments; segment < segments + file->e_phnum; segment++) {
        size_t lead = segment->p_vaddr % PAGE_BYTES;
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X)
            EXPECT(!mprotect(base + segment->p_vaddr - lead, lead + segment->p_memsz, protection));
    }
}

static void visit_symbol(const Elf64_Sym *symbol, const char *name, char *address, void *runtime)
{
    if (!strcmp(name, "ncclDevFuncRowToId"))
        learn_functions((const int *)address, symbol->st_size / sizeof(int));
    if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_shndx == SHN_UNDEF)
        return;
    if (!strncmp(name, "cuda", 4) && isupper((unsigned char)name[4])) {
        redirect(address, symbol->st_size, name, dlsym(runtime, name));
    } else if (strstr(name, "Kernel") || strstr(name, "oneRankReduce")) {
        kernels = standin_resize(kernels, kernel_count + 1, sizeof *kernels);
        kernels[kernel_count++] = (struct kernel){address, name};
    }
}

/* A function of another library is called through a table, which the relocations describe. */
static void replace_import(const char *file, char *base, const char *name, void *replacement)
{
    const Elf64_Ehdr *header = (const void *)file;
    const Elf64_Shdr *sections = (const void *)(file + header->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (section->sh_type != SHT_RELA)
            continue;
        const Elf64_Rela *entries = (const void *)(file + section->sh_offset);
        const Elf64_Shdr *table = &sections[section->sh_link];
        const Elf64_Sym *symbols = (const void *)(file + table->sh_offset);
        const char *names = file + sections[table->sh_link].sh_offset;
        for (size_t i = 0; i < section->sh_size / sizeof *entries; i++)
            if (ELF64_R_TYPE(entries[i].r_info) == R_X86_64_JUMP_SLOT &&
                !strcmp(names + symbols[ELF64_R_SYM(entries[i].r_info)].st_name, name))
                *(void **)(base + entries[i].r_offset) = replacement;
    }
}

__attribute__((constructor)) static void redirect_runtime(void)
{
    Dl_info nccl, self;
    EXPECT(dladdr((void *)ncclGetVersion, &nccl) && dladdr((void *)redirect_runtime, &self));
    void *runtime = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    int version;
    EXPECT(runtime && !ncclGetVersion(&version) && version == emulated_release);

    const char *file = map_file(nccl.dli_fname); /* for good: the names point into it */
    const Elf64_Ehdr *header = (const void *)file;
    const Elf64_Shdr *sections = (const void *)(file + header->e_shoff), *table = sections;
    while (table->sh_type != SHT_SYMTAB)
        EXPECT(++table < sections + header->e_shnum);
    const Elf64_Sym *symbols = (const void *)(file + table->sh_offset);
    const char *names = file + sections[table->sh_link].sh_offset;

    protect_code(header, nccl.dli_fbase, PROT_READ | PROT_WRITE | PROT_EXEC);
    for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++)
        visit_symbol(&symbols[i], names + symbols[i].st_name,
                     (char *)nccl.dli_fbase + symbols[i].st_value, runtime);
    protect_code(header, nccl.dli_fbase, PROT_READ | PROT_EXEC);
    replace_import(file, nccl.dli_fbase, "sched_yield", take_nap);
}
